#include "stalls/detector.h"

#include <sys/param.h>

#include "base/settings.h"
#include "stalls/calls/gpu.h"
#include "stalls/report.h"
#include "stalls/reporter.h"
#include "stalls/watchdog.h"
#include "threads/observer.h"

#define FIRST_LOG_MS 60000
#define ANSWERS_IN_A_TICK 512
#define LONGEST_REPORT_MS 15000

int fg_expected_waits;

/* Whether one process prints a report for all ranks. */
static bool can_merge(void)
{
    return fg_registry_is_complete() && (fg_has_supervisor() || fg_reporter_is_available());
}

static void start_reporter(struct fg_detector *detector, const char *occasion)
{
    detector->stall.reported_ms = detector->now_ms;
    if (!fg_has_supervisor())
        fg_reporter_start(occasion);
}

static void announce(struct fg_detector *detector, int64_t stall, enum fg_phase phase,
                     bool is_merged)
{
    detector->announcement =
        (struct fg_announcement){stall,
                                 phase,
                                 fg_watchdog_rank().rank,
                                 detector->now_ms - detector->own.since_ms,
                                 fg_group_short_id(detector->own.wait.call.group),
                                 is_merged};
    fg_announcement_write(&detector->announcement);
}

static void begin_own_stall(struct fg_detector *detector)
{
    fg_announcement_read(&detector->announcement);
    if (fg_rules_is_announced(detector))
        return;
    int64_t stall = detector->announcement.stall + 1;
    if (!fg_stall_number_claim(&stall)) {
        /* Another rank took this number. If its stall is over already, the next tick tries the
         * next number. */
        detector->announcement = (struct fg_announcement){stall, FG_NO_STALL, .rank = -1};
        return;
    }
    const bool is_waiting = fg_rules_is_waiting(detector);
    const int64_t waited_ms = fg_rules_stalled_ms(detector) ?: fg_rules_warned_ms(detector);
    detector->own.number = stall;
    detector->own.wait = is_waiting ? detector->waits.current : (struct fg_call_wait){0};
    detector->own.since_ms = detector->now_ms - waited_ms;
    announce(detector, stall, FG_STALLED, can_merge());
    fg_report_event(detector, stall, FG_STILL_WAITING, waited_ms);
}

/* "without_wait" is the outcome if the stall came from a library's warning or a child. */
static void end_own_stall_if_over(struct fg_detector *detector, enum fg_outcome without_wait)
{
    const int64_t stall = detector->own.number;
    if (!stall || detector->killed_at_ms)
        return;
    const struct fg_call_wait *wait = &detector->own.wait;
    const enum fg_outcome outcome =
        wait->id ? fg_wait_outcome(&detector->waits, wait) : without_wait;
    if (outcome == FG_STILL_WAITING)
        return;
    detector->own.number = detector->warning->first_ms = 0;
    fg_report_event(detector, stall, outcome, fg_uptime_ms() - detector->own.since_ms);
    fg_announcement_read(&detector->announcement);
    if (detector->announcement.stall == stall && detector->announcement.phase == FG_STALLED)
        announce(detector, stall, FG_NO_STALL, detector->announcement.is_merged);
}

/* Only a change between two polls in a row counts: the stamp itself may be hours old. */
static void follow_expected_waits(struct fg_detector *detector)
{
    const int64_t stamp = fg_stamp_read(FG_EXPECTED_STAMP);
    if (detector->expected.is_followed && stamp != detector->expected.stamp)
        detector->expected_ms = detector->now_ms;
    detector->expected.stamp = stamp;
    detector->expected.is_followed = true;
}

static void publish_expected_wait(struct fg_detector *detector)
{
    if (__atomic_load_n(&fg_expected_waits, __ATOMIC_RELAXED) <= 0 || !detector->limit_ms)
        return;
    detector->expected_ms = detector->now_ms;
    if (detector->now_ms - detector->expected.written_ms >= detector->limit_ms / 4) {
        detector->expected.written_ms = detector->now_ms;
        fg_stamp_update(FG_EXPECTED_STAMP);
    }
}

static void poll_control_files(struct fg_detector *detector)
{
    const bool must_poll = fg_rules_must_poll(detector);
    detector->expected.is_followed &= must_poll;
    /* While a stall from before this process stands, only its heartbeat says if it is alive. */
    const bool has_stale_stall = detector->announcement.phase == FG_STALLED &&
                                 detector->announcement.stall == detector->stale_stall;
    const int64_t interval_ms = must_poll         ? fg_rules_poll_interval_ms(detector)
                                : has_stale_stall ? 1000
                                                  : INT64_MAX;
    if (!fg_control_files_have_changed() && detector->now_ms - detector->last_poll_ms < interval_ms)
        return;
    detector->last_poll_ms = detector->now_ms;
    detector->request = fg_stamp_read(FG_REQUEST_STAMP);
    if (!detector->limit_ms)
        return;
    fg_announcement_read(&detector->announcement);
    if (must_poll)
        follow_expected_waits(detector);
    if (detector->own.number)
        fg_stamp_update(FG_HEARTBEAT_STAMP);
    /* If the rank that announced it is still alive, it is waiting for this one. */
    if (has_stale_stall && detector->announcement.stall == detector->stale_stall &&
        fg_stamp_read(FG_HEARTBEAT_STAMP) != detector->heartbeat_at_start)
        detector->stale_stall--;
}

static void sample_activity(struct fg_detector *detector)
{
    const bool is_first = detector->baseline_ms <= detector->waits.quiet_since_ms;
    fg_activity_sample(&detector->activity, &detector->waits, detector->now_ms, is_first);
    detector->baseline_ms = is_first ? detector->now_ms : detector->baseline_ms;
}

static void update_inputs(struct fg_detector *detector)
{
    const int64_t suspended_ms = fg_rules_advance(detector, fg_uptime_ms());
    const uint64_t wait_before = detector->waits.current.id;
    fg_waits_update(&detector->waits, detector->now_ms, suspended_ms);
    /* Until its wait was recognised, a thread that spins in it counted as working. */
    if (detector->waits.current.id != wait_before) {
        const int64_t since_ms =
            detector->waits.current.id ? detector->waits.current.since_ms : INT64_MAX;
        detector->activity.spinning_ms = MIN(detector->activity.spinning_ms, since_ms);
    }
    if (fg_rules_is_sample_due(detector))
        sample_activity(detector);
    detector->world_size = fg_watchdog_rank().world_size;
    detector->is_rank = fg_watchdog_rank().rank >= 0 || fg_calls_have_started();
    const bool is_launcher = detector->activity.has_watched_descendants && !fg_calls_have_started();
    detector->has_deadlocked_child = fg_deadlocks_stand() && !is_launcher;
    if (!fg_rules_warned_ms(detector))
        detector->warning->first_ms = 0; /* The next warning starts a new series. */
}

static void update_stall(struct fg_detector *detector)
{
    publish_expected_wait(detector);
    poll_control_files(detector);
    const bool has_reason =
        detector->warning->first_ms ||
        (detector->has_deadlocked_child && fg_rules_stalled_ms(detector) >= detector->limit_ms);
    end_own_stall_if_over(detector, has_reason ? FG_STILL_WAITING : FG_CLEARED);
    if (detector->limit_ms && fg_rules_is_limit_reached(detector))
        begin_own_stall(detector);
    fg_rules_follow_announcement(detector);
}

static struct fg_answer_to_stall answer_for(const struct fg_detector *detector, int64_t stall)
{
    return (struct fg_answer_to_stall){stall, fg_gpu_calls.count, fg_gpu_calls.balance,
                                       stall != FG_EVERY_STALL && detector->waits.is_on_gpu};
}

/* A script around the real rank has the same number, and must not answer for it. */
static void write_answer(const struct fg_detector *detector, struct fg_answer_to_stall answer)
{
    const int rank = fg_watchdog_rank().rank;
    if (fg_settings.kills_on_stall && rank >= 0 &&
        (fg_calls_have_started() || !detector->activity.has_watched_descendants))
        fg_answer_write(rank, &answer);
}

static void vote(struct fg_detector *detector)
{
    const enum fg_vote vote = fg_rules_vote(detector);
    if (vote != FG_BLOCKED && fg_settings.kills_on_stall &&
        detector->now_ms - detector->stall.voted_ms >=
            MAX(fg_rules_poll_interval_ms(detector), 2 * FG_TICK_MS)) {
        detector->stall.voted_ms = detector->now_ms;
        fg_stamp_update(vote == FG_MOVES_DATA ? FG_DATA_STAMP : FG_WORK_STAMP);
    }
}

static void respond_to_stall(struct fg_detector *detector)
{
    /* A launcher's own polling must not delay the kill of its ranks. */
    if (detector->is_rank ||
        (detector->announcement.rank < 0 && !detector->activity.has_watched_descendants))
        vote(detector);
    if (!detector->is_rank && !detector->own.number)
        return;
    const struct fg_response response = fg_rules_respond_to_stall(detector);
    const struct fg_dump dump = {detector, FG_FOR_STALL, response};
    if (response.needs_dump)
        fg_report_dump(&dump);
    if ((response.needs_dump || !detector->stall.has_printed) && fg_report_must_print(detector)) {
        detector->stall.has_printed = true;
        fg_report_print(&dump);
    }
    const struct fg_answer_to_stall answer = answer_for(detector, detector->stall.number);
    if (response.needs_dump || answer.gpu_calls != detector->stall.answer.gpu_calls ||
        answer.is_on_gpu != detector->stall.answer.is_on_gpu)
        write_answer(detector, detector->stall.answer = answer);
    if (detector->own.number && detector->announcement.is_merged && !detector->stall.reported_ms)
        start_reporter(detector, "stall");
}

static void dump_unprompted(struct fg_detector *detector)
{
    const struct fg_dump dump = {detector, FG_UNPROMPTED, fg_rules_respond_unprompted(detector)};
    if (dump.response.needs_dump) {
        fg_report_dump(&dump);
        fg_report_print(&dump);
    }
}

/* Whether the whole job is idle is for the reader of the records to say. The last process to become
 * idle finds its own stamp unchanged, and starts the reporter. */
static void follow_idleness(struct fg_detector *detector)
{
    if (fg_rules_has_left_idle(detector))
        fg_report_progress();
    if (fg_rules_has_become_idle(detector)) {
        const struct fg_dump dump = {detector, FG_FOR_IDLENESS, {.doing = FG_IDLE}};
        fg_report_dump(&dump);
        detector->idle.stamp = fg_stamp_update(FG_IDLE_STAMP);
        detector->idle.report_due_ms = detector->now_ms + 3 * FG_TICK_MS;
        if (fg_registry_is_complete() && !can_merge() && detector->idle.count == 1)
            fg_report_print(&dump);
    }
    if (detector->idle.report_due_ms && detector->now_ms >= detector->idle.report_due_ms) {
        detector->idle.report_due_ms = 0;
        /* The reporter's work would hide this rank's idleness from a stall that has begun. */
        struct fg_announcement latest = {0};
        fg_announcement_read(&latest);
        const bool has_stall = latest.phase == FG_STALLED && latest.stall != detector->stale_stall;
        if (!has_stall && fg_stamp_read(FG_IDLE_STAMP) == detector->idle.stamp && can_merge())
            start_reporter(detector, "idle");
    }
}

static void respond(struct fg_detector *detector)
{
    if (detector->request >= 0 && detector->request != detector->answered_request) {
        detector->answered_request = detector->request;
        fg_report_dump(
            &(struct fg_dump){detector, FG_FOR_REQUEST, {.doing = fg_rules_doing(detector, 0)}});
    }
    if (fg_rules_is_stalled(detector))
        respond_to_stall(detector);
    else if (fg_rules_is_unprompted_dump_due(detector) && !fg_registry_is_complete())
        dump_unprompted(detector);
    follow_idleness(detector);
    /* So that a report on a running job, or on one that gets SIGKILL, can name a straggler. */
    if (detector->now_ms >= detector->log_due_ms) {
        detector->log_due_ms += detector->now_ms - detector->started_ms;
        fg_report_calls();
    }
}

/* Only the rank that announced the stall reads every answer. To the others some are unheard. */
static enum fg_vote strongest_vote(struct fg_detector *detector)
{
    struct fg_tally *tally = &detector->stall.tally;
    fg_tally_add_stamp(tally, FG_MAY_WORK, fg_stamp_read(FG_WORK_STAMP), detector->now_ms);
    fg_tally_add_stamp(tally, FG_MOVES_DATA, fg_stamp_read(FG_DATA_STAMP), detector->now_ms);
    const int64_t lifetime_ms = fg_rules_poll_interval_ms(detector) + FG_RESPONSE_MS;
    const enum fg_vote heard =
        MAX(fg_tally_of_stamps(tally, detector->now_ms, lifetime_ms), fg_rules_vote(detector));
    if (heard != FG_BLOCKED || !detector->own.number)
        return MAX(heard, FG_MAY_WORK);
    for (int read = 0; read < ANSWERS_IN_A_TICK && tally->answers.count < detector->world_size;
         read++) {
        const struct fg_answer_to_stall answer = fg_answer_read(tally->answers.count);
        if (answer.stall < detector->stall.number)
            break;
        fg_tally_add_answer(tally, &answer);
    }
    return fg_tally_of_answers(tally, detector->world_size);
}

static void kill_job_if_due(struct fg_detector *detector, bool is_reporting)
{
    const int64_t waited_ms = fg_rules_stalled_ms(detector);
    const bool may_decide =
        detector->own.number || waited_ms >= (FG_LIMITS_FOR_WORK - 1) * detector->limit_ms;
    if (!may_decide || !fg_rules_is_stalled(detector) || !detector->stall.has_dump ||
        detector->killed_at_ms ||
        !fg_may_kill(strongest_vote(detector), waited_ms, detector->limit_ms))
        return;
    const int64_t reported_ms = detector->stall.reported_ms;
    if (is_reporting && detector->now_ms - reported_ms < LONGEST_REPORT_MS)
        return;
    fg_announcement_read(&detector->announcement);
    if (detector->announcement.phase != FG_STALLED)
        return;
    announce(detector, detector->announcement.stall,
             fg_rank_is_restarted() ? FG_RESTARTING : FG_KILLING, detector->announcement.is_merged);
    fg_report_event(detector, detector->stall.number, FG_KILLED, waited_ms);
}

/* Returns whether it is still running. */
static bool follow_reporter(struct fg_detector *detector)
{
    const enum fg_helper_state state = fg_reporter_poll();
    if (state >= FG_HELPER_DONE)
        detector->baseline_ms = 0; /* The kernel has added its work to this process's. */
    if (state == FG_HELPER_FAILED && detector->own.number)
        announce(detector, detector->own.number, FG_STALLED, false);
    return state != FG_HELPER_IDLE;
}

void fg_detector_tick(struct fg_detector *detector)
{
    const bool is_reporting = follow_reporter(detector);
    update_inputs(detector);
    if (fg_rules_has_resumed(detector))
        fg_report_resumed();
    update_stall(detector);
    if (!detector->killed_at_ms) /* A dump would show the kill, and not the stall. */
        respond(detector);
    if (fg_settings.kills_on_stall)
        kill_job_if_due(detector, is_reporting);
    if (fg_rules_should_exit(detector))
        fg_watchdog_exit_rank();
    detector->last_tick_end_ms = fg_uptime_ms();
}

bool fg_detector_stop(struct fg_detector *detector)
{
    const bool is_reported = fg_rules_is_stalled(detector) && detector->stall.has_dump;
    if (!detector->limit_ms || is_reported || detector->killed_at_ms)
        return false;
    update_inputs(detector);
    if (!detector->is_rank)
        return false;
    if (detector->baseline_ms > detector->waits.quiet_since_ms &&
        detector->activity.sampled_ms < detector->now_ms - FG_TICK_MS)
        sample_activity(detector);
    const struct fg_dump dump = {detector, FG_FOR_STOP, {.doing = fg_rules_doing(detector, 0)}};
    fg_report_dump(&dump);
    const bool has_stall = fg_rules_waited_ms(detector) >= FG_SHORTEST_STALL_AT_STOP_MS;
    const bool may_be_awaited =
        detector->waits.has_made_calls && !fg_rules_is_waiting(detector) &&
        detector->now_ms - detector->waits.quiet_since_ms >= FG_SHORTEST_STALL_AT_STOP_MS;
    if ((has_stall || (may_be_awaited && dump.response.doing == FG_IDLE)) && !can_merge())
        fg_report_print(&dump);
    else if (has_stall && fg_stop_claim())
        start_reporter(detector, "stop");
    return detector->world_size > 1 && (has_stall || may_be_awaited);
}

void fg_detector_begin(struct fg_detector *detector)
{
    const int64_t now_ms = fg_uptime_ms();
    *detector = (struct fg_detector){
        .now_ms = now_ms,
        .limit_ms = fg_settings.stall_after_ms,
        .waits = {.caller = fg_pid(), .quiet_since_ms = now_ms, .asleep_since_ms = now_ms},
        .warning = &fg_library_warning,
        .last_tick_end_ms = now_ms,
        .log_due_ms = now_ms + FIRST_LOG_MS,
        .started_ms = now_ms};
    fg_announcement_read(&detector->announcement);
    detector->stale_stall = detector->announcement.stall;
    detector->heartbeat_at_start = fg_stamp_read(FG_HEARTBEAT_STAMP);
    detector->request = detector->answered_request = fg_stamp_read(FG_REQUEST_STAMP);
    fg_report_start();
}

void fg_detector_end(struct fg_detector *detector, int status)
{
    detector->waits.native.id = 0;
    end_own_stall_if_over(detector, status || detector->warning->is_fatal ? FG_FAILED : FG_CLEARED);
    fg_report_exit(status);
    if (fg_calls_have_started()) /* Else the rank may be a script, which runs other programs next.
                                  */
        write_answer(detector, answer_for(detector, FG_EVERY_STALL));
}
