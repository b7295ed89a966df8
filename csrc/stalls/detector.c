#include "stalls/detector.h"

#include "base/settings.h"
#include "output/enter.h"
#include "stalls/groups.h"
#include "stalls/report.h"
#include "stalls/watchdog.h"

static void announce(struct fg_detector *detector, int64_t stall, enum fg_phase phase)
{
    detector->announcement = (struct fg_announcement){
        stall, phase, fg_watchdog_rank().rank, detector->now_ms - detector->own.since_ms,
        fg_group_short_id(detector->own.wait.call.group)};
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
    const int64_t waited_ms =
        is_waiting ? fg_rules_waited_ms(detector) : fg_rules_warned_ms(detector);
    detector->own.number = stall;
    detector->own.wait = is_waiting ? detector->waits.current : (struct fg_call_wait){0};
    detector->own.since_ms = detector->now_ms - waited_ms;
    fg_report_event(stall, FG_STILL_WAITING, waited_ms);
    announce(detector, stall, FG_STALLED);
}

/* "without_wait" is the outcome if the stall came from a library's warning, not a call. */
static void end_own_stall_if_over(struct fg_detector *detector, enum fg_outcome without_wait)
{
    const int64_t stall = detector->own.number;
    if (!stall || detector->killed_at_ms)
        return;
    const enum fg_outcome outcome =
        detector->own.wait.id ? fg_wait_outcome(&detector->own.wait) : without_wait;
    if (outcome == FG_STILL_WAITING)
        return;
    detector->own.number = detector->warning->first_ms = 0;
    fg_report_event(stall, outcome, fg_uptime_ms() - detector->own.since_ms);
    fg_announcement_read(&detector->announcement);
    if (detector->announcement.stall == stall && detector->announcement.phase == FG_STALLED)
        announce(detector, stall, FG_NO_STALL);
}

static void poll_control_files(struct fg_detector *detector)
{
    detector->last_poll_ms = detector->now_ms;
    detector->request = fg_stamp_read(FG_REQUEST_FILE);
    if (!detector->limit_ms)
        return;
    fg_announcement_read(&detector->announcement);
    if (detector->own.number)
        fg_stamp_update(FG_HEARTBEAT_FILE, false);
    /* A stall from before this process began may be left over from an earlier job. But if the rank
     * that announced it is still alive, it is waiting for this one. */
    if (detector->announcement.phase == FG_STALLED &&
        detector->announcement.stall == detector->stale_stall &&
        fg_stamp_read(FG_HEARTBEAT_FILE) != detector->heartbeat_at_start)
        detector->stale_stall--;
}

static void update_stall(struct fg_detector *detector)
{
    detector->world_size = fg_watchdog_rank().world_size;
    detector->is_rank = fg_watchdog_rank().rank >= 0 || fg_calls_have_started();
    if (!fg_rules_warned_ms(detector))
        detector->warning->first_ms = 0; /* The next warning starts a new series. */
    if (fg_rules_is_poll_due(detector))
        poll_control_files(detector);
    end_own_stall_if_over(detector, detector->warning->first_ms ? FG_STILL_WAITING : FG_CLEARED);
    if (detector->limit_ms && fg_rules_is_limit_reached(detector))
        begin_own_stall(detector);
    fg_rules_follow_announcement(detector);
}

static bool has_request(const struct fg_detector *detector)
{
    return detector->request >= 0 && detector->request != detector->answered_request;
}

static bool is_stalled_rank(const struct fg_detector *detector)
{
    return detector->is_rank && fg_rules_is_stalled(detector);
}

static bool needs_unprompted_dump(struct fg_detector *detector)
{
    return fg_rules_is_unprompted_dump_due(detector) && !fg_registry_is_complete();
}

static void dump(const struct fg_detector *detector, enum fg_dump_reason reason,
                 struct fg_response response)
{
    if (response.delays_kill && response.needs_dump)
        fg_stamp_update(FG_BUSY_FILE, true);
    if (response.needs_dump)
        fg_report_dump(&(struct fg_dump){detector, reason, response.activity, response.is_overdue});
    if (response.delays_kill)
        fg_stamp_update(FG_BUSY_FILE, false);
}

static void respond(struct fg_detector *detector, enum fg_activity activity)
{
    const bool is_measured = activity != FG_STILL_MEASURING;
    if (is_measured && has_request(detector)) {
        detector->answered_request = detector->request;
        dump(detector, FG_FOR_REQUEST, (struct fg_response){activity, .needs_dump = true});
    }
    if (is_stalled_rank(detector))
        dump(detector, FG_FOR_STALL, fg_rules_respond_to_stall(detector, activity));
    else if (is_measured && needs_unprompted_dump(detector))
        dump(detector, FG_UNPROMPTED, fg_rules_respond_unprompted(detector, activity));
}

static void kill_job_if_due(struct fg_detector *detector)
{
    const bool is_waiting = fg_rules_is_waiting(detector) || detector->warning->first_ms;
    if (!is_waiting || !fg_rules_is_stalled(detector) || !detector->stall.has_dump ||
        detector->killed_at_ms ||
        !fg_rules_should_kill(detector, fg_stamp_read(FG_BUSY_FILE),
                              fg_control_files_are_deleted()))
        return;
    fg_announcement_read(&detector->announcement);
    if (detector->announcement.phase != FG_STALLED)
        return;
    announce(detector, detector->announcement.stall, FG_KILLING);
    fg_report_event(detector->stall.number, FG_KILLED,
                    fg_rules_waited_ms(detector) ?: fg_rules_warned_ms(detector));
}

int64_t fg_detector_tick(struct fg_detector *detector)
{
    const int64_t suspended_ms = fg_rules_advance(detector, fg_uptime_ms());
    fg_waits_update(&detector->waits, detector->now_ms, suspended_ms);

    struct fg_held held = fg_enter();
    if (fg_rules_has_resumed(detector))
        fg_report_resumed();
    update_stall(detector);
    /* Once the job is being killed, a dump would show the kill and not the stall. */
    const bool must_respond =
        !detector->killed_at_ms &&
        (has_request(detector) || is_stalled_rank(detector) || needs_unprompted_dump(detector));
    fg_unlock(&held);

    const bool is_measuring = must_respond && !fg_rules_is_waiting(detector);
    if (!is_measuring || suspended_ms)
        fg_activity_reset();
    const enum fg_activity activity =
        is_measuring ? fg_activity_sample(detector->now_ms, detector->waits.quiet_since_ms)
                     : FG_IDLE;

    held = fg_enter();
    if (must_respond)
        respond(detector, activity);
    if (fg_settings.kills_on_stall)
        kill_job_if_due(detector);
    if (fg_rules_should_exit(detector))
        fg_watchdog_exit_rank();
    fg_unlock(&held);
    detector->last_tick_end_ms = fg_uptime_ms();
    return is_measuring ? FG_ACTIVITY_INTERVAL_MS : FG_TICK_MS;
}

void fg_detector_begin(struct fg_detector *detector)
{
    const int64_t now_ms = fg_uptime_ms();
    *detector = (struct fg_detector){.now_ms = now_ms,
                                     .limit_ms = fg_settings.stall_after_ms,
                                     .waits = {.quiet_since_ms = now_ms, .asleep_since_ms = now_ms},
                                     .warning = &fg_library_warning,
                                     .last_tick_end_ms = now_ms};
    fg_activity_reset();
    fg_announcement_read(&detector->announcement);
    detector->stale_stall = detector->announcement.stall;
    detector->heartbeat_at_start = fg_stamp_read(FG_HEARTBEAT_FILE);
    detector->request = detector->answered_request = fg_stamp_read(FG_REQUEST_FILE);
    fg_report_start();
}

void fg_detector_end(struct fg_detector *detector, int status)
{
    end_own_stall_if_over(detector, status || detector->warning->is_fatal ? FG_FAILED : FG_CLEARED);
    fg_report_exit(status);
}
