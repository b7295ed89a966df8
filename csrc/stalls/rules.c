#include "stalls/rules.h"

#include <sys/param.h>

/* The time that a rank needs to measure itself and write its dump, once it has polled. */
#define RESPONSE_MS 1500
/* The extra time for a rank that has begun a dump: that can be slow on a loaded host. */
#define MAX_DUMP_MS 10000
#define MAX_POLL_INTERVAL_MS 1500
#define SPINNING_FACTOR 3 /* Both are multiples of --stall-after. */
#define WORKING_FACTOR 10
#define MAX_BUSY_UNPROMPTED_DUMPS 8

/* The more ranks share one file server, the less often each of them polls it. */
static int64_t poll_interval_ms(const struct fg_detector *detector)
{
    return MIN(detector->world_size / 5, MAX_POLL_INTERVAL_MS);
}

int64_t fg_grace_period_ms(enum fg_activity activity, int64_t limit_ms)
{
    if (activity >= FG_TRANSFERRING)
        return INT64_MAX;
    const int factor = activity > FG_SPINNING ? WORKING_FACTOR : SPINNING_FACTOR;
    return activity <= FG_IDLE ? 0 : factor * limit_ms;
}

int64_t fg_rules_advance(struct fg_detector *detector, int64_t now_ms)
{
    const int64_t elapsed_ms = now_ms - detector->now_ms;
    detector->now_ms = now_ms;
    /* A slow file server can make the tick itself long, so that part gets a wider margin. */
    if (now_ms - detector->last_tick_end_ms <= RESPONSE_MS && elapsed_ms <= 5 * RESPONSE_MS)
        return 0;
    const int64_t suspended_ms = elapsed_ms - FG_TICK_MS;
    detector->stall.read_at_ms += suspended_ms;
    detector->stall.began_ms += suspended_ms;
    detector->stall.last_slow_ms += suspended_ms;
    detector->own.since_ms += suspended_ms;
    detector->stall.last_busy_ms = now_ms; /* The other ranks may resume later than this one. */
    return suspended_ms;
}

bool fg_rules_is_poll_due(const struct fg_detector *detector)
{
    return detector->now_ms - detector->last_poll_ms >= poll_interval_ms(detector);
}

int64_t fg_rules_waited_ms(const struct fg_detector *detector)
{
    const struct fg_call_wait *wait = &detector->waits.current;
    return wait->id ? detector->now_ms - wait->since_ms : 0;
}

int64_t fg_rules_warned_ms(const struct fg_detector *detector)
{
    const struct fg_library_warning *warning = detector->warning;
    const bool has_stopped = !warning->is_fatal &&
                             detector->now_ms - warning->last_ms > warning->period_ms + RESPONSE_MS;
    if (!warning->first_ms || has_stopped)
        return 0;
    return warning->last_ms - warning->first_ms + warning->period_ms + 1;
}

bool fg_rules_is_waiting(const struct fg_detector *detector)
{
    const int64_t waited_ms = fg_rules_waited_ms(detector);
    return waited_ms >= FG_ACTIVITY_WINDOW_MS ||
           (detector->limit_ms && waited_ms >= detector->limit_ms);
}

pid_t fg_rules_waiting_thread(const struct fg_detector *detector)
{
    const struct fg_call_slot *slot = detector->waits.current.slot;
    return slot && fg_rules_is_waiting(detector) ? slot->thread : 0;
}

bool fg_rules_is_stalled(const struct fg_detector *detector)
{
    return detector->announcement.phase != FG_NO_STALL &&
           detector->announcement.stall > detector->stale_stall;
}

bool fg_rules_is_limit_reached(const struct fg_detector *detector)
{
    const int64_t limit_ms = detector->limit_ms, warned_ms = fg_rules_warned_ms(detector);
    const bool is_warned =
        warned_ms && (warned_ms >= limit_ms || !detector->warning->is_period_shortened);
    return !detector->own.number && (fg_rules_waited_ms(detector) >= limit_ms || is_warned);
}

bool fg_rules_is_announced(const struct fg_detector *detector)
{
    /* A stall that was announced before this wait began belongs to an earlier wait. */
    const bool is_for_earlier_wait =
        detector->stall.number == detector->announcement.stall &&
        fg_rules_waited_ms(detector) >= detector->limit_ms &&
        detector->stall.read_at_ms + FG_ACTIVITY_WINDOW_MS < detector->waits.current.since_ms;
    return fg_rules_is_stalled(detector) &&
           (!is_for_earlier_wait || detector->announcement.phase == FG_KILLING);
}

void fg_rules_follow_announcement(struct fg_detector *detector)
{
    const struct fg_announcement *announcement = &detector->announcement;
    const int64_t now_ms = detector->now_ms;
    if (!fg_rules_is_stalled(detector))
        return;
    if (detector->is_rank && announcement->phase == FG_KILLING && !detector->killed_at_ms)
        detector->killed_at_ms = now_ms;
    if (detector->stall.number != announcement->stall)
        detector->stall = (typeof(detector->stall)){.number = announcement->stall,
                                                    .read_at_ms = now_ms,
                                                    .began_ms = now_ms - announcement->waited_ms,
                                                    .busy_stamp = detector->stall.busy_stamp,
                                                    .last_busy_ms = now_ms};
}

/* Some ranks may keep working, with calls too far apart for an activity window to see. */
static bool keeps_calling(const struct fg_detector *detector)
{
    const int64_t last_call_ms = detector->waits.quiet_since_ms;
    return detector->waits.has_made_calls &&
           last_call_ms > detector->stall.began_ms + FG_ACTIVITY_WINDOW_MS &&
           detector->now_ms - last_call_ms < detector->limit_ms;
}

/* How long this rank has kept the others waiting without making a call. */
static int64_t late_by_ms(const struct fg_detector *detector)
{
    const int64_t stalled_ms = detector->now_ms - detector->stall.read_at_ms + detector->limit_ms;
    return MIN(stalled_ms, detector->now_ms - detector->waits.quiet_since_ms);
}

struct fg_response fg_rules_respond_to_stall(struct fg_detector *detector,
                                             enum fg_activity measured)
{
    typeof(detector->stall) *stall = &detector->stall;
    if (measured == FG_STILL_MEASURING) {
        /* The stall may clear before the measurement ends, so record the stacks now. */
        const bool is_first = !stall->has_dump && !stall->has_partial_dump;
        stall->has_partial_dump = true;
        return (struct fg_response){measured, .delays_kill = is_first, .needs_dump = is_first};
    }
    const bool is_waiting = fg_rules_is_waiting(detector), is_calling = keeps_calling(detector);
    const enum fg_activity activity = measured == FG_IDLE && is_calling ? FG_CALLING : measured;
    const bool is_slow =
        !is_waiting && late_by_ms(detector) < fg_grace_period_ms(activity, detector->limit_ms);
    if (is_slow)
        stall->last_slow_ms = detector->now_ms;
    /* One idle window proves little: a slow rank counts as stuck after two. */
    const bool is_now_stuck =
        stall->dumped_as_slow && detector->now_ms - stall->last_slow_ms >= RESPONSE_MS / 2;
    const bool has_changed = is_now_stuck || is_waiting != stall->dumped_as_waiting;
    /* The job must not be killed before this rank's final state is recorded. */
    const bool owes_dump = !is_waiting && (!stall->has_dump || stall->dumped_as_slow);
    const struct fg_response response = {
        .activity = activity,
        .is_overdue = !is_waiting && !is_slow && activity > FG_IDLE,
        .delays_kill = is_slow || is_calling || owes_dump,
        .needs_dump = !stall->has_dump || (has_changed && !is_slow),
    };
    if (response.needs_dump) {
        stall->has_dump = true;
        stall->dumped_as_waiting = is_waiting;
        stall->dumped_as_slow = is_slow;
    }
    return response;
}

bool fg_rules_is_unprompted_dump_due(struct fg_detector *detector)
{
    typeof(detector->unprompted) *unprompted = &detector->unprompted;
    const struct fg_waits *waits = &detector->waits;
    if (waits->quiet_since_ms != unprompted->quiet_since_ms) {
        unprompted->quiet_since_ms = waits->quiet_since_ms;
        unprompted->next_ms = waits->quiet_since_ms + detector->limit_ms;
    }
    const bool is_newly_asleep = waits->asleep_since_ms != unprompted->asleep_since_ms &&
                                 detector->now_ms - waits->asleep_since_ms >= detector->limit_ms;
    return detector->limit_ms && (detector->now_ms >= unprompted->next_ms || is_newly_asleep) &&
           !fg_rules_is_waiting(detector) && !fg_rules_is_stalled(detector);
}

struct fg_response fg_rules_respond_unprompted(struct fg_detector *detector,
                                               enum fg_activity measured)
{
    typeof(detector->unprompted) *unprompted = &detector->unprompted;
    const int64_t quiet_ms = detector->now_ms - detector->waits.quiet_since_ms;
    const bool is_busy = measured > FG_IDLE;
    unprompted->next_ms = detector->now_ms + quiet_ms; /* The interval doubles each time. */
    if (detector->now_ms - detector->waits.asleep_since_ms >= detector->limit_ms)
        unprompted->asleep_since_ms = detector->waits.asleep_since_ms;
    /* If every training step is long, do not fill the log: report only a much longer one. */
    if (is_busy && unprompted->busy_count++ >= MAX_BUSY_UNPROMPTED_DUMPS &&
        quiet_ms < unprompted->longest_quiet_ms * 3 / 2)
        return (struct fg_response){.needs_dump = false};
    unprompted->longest_quiet_ms = MAX(unprompted->longest_quiet_ms, quiet_ms);
    unprompted->is_current = true;
    const bool is_overdue = is_busy && quiet_ms >= fg_grace_period_ms(measured, detector->limit_ms);
    return (struct fg_response){measured, is_overdue, .needs_dump = true};
}

bool fg_rules_has_resumed(struct fg_detector *detector)
{
    const bool has_resumed = detector->unprompted.is_current &&
                             detector->waits.quiet_since_ms != detector->unprompted.quiet_since_ms;
    detector->unprompted.is_current &= !has_resumed;
    return has_resumed;
}

/* Wait longer if a slow rank cannot report it: the files are gone, or the job is starting. */
static int64_t kill_after_ms(const struct fg_detector *detector, bool are_files_deleted)
{
    if (are_files_deleted)
        return WORKING_FACTOR * detector->limit_ms;
    const bool is_starting =
        fg_rules_is_waiting(detector) && detector->waits.current.call.kind == FG_START;
    return (is_starting ? SPINNING_FACTOR : 1) * detector->limit_ms;
}

bool fg_rules_should_kill(struct fg_detector *detector, int64_t busy_stamp, bool are_files_deleted)
{
    const int64_t now_ms = detector->now_ms, due_ms = kill_after_ms(detector, are_files_deleted);
    const int64_t response_ms = poll_interval_ms(detector) + RESPONSE_MS;
    if (busy_stamp != detector->stall.busy_stamp)
        detector->stall.last_busy_ms = now_ms;
    detector->stall.busy_stamp = busy_stamp;
    /* Only a recent warning shows that the library is still stalled. */
    const bool is_warned = fg_rules_warned_ms(detector) >= due_ms &&
                           now_ms - detector->warning->last_ms <= response_ms + RESPONSE_MS;
    const int64_t dump_ms = busy_stamp % 2 == 1 ? MAX_DUMP_MS : 0;
    return now_ms - detector->stall.last_busy_ms >= response_ms + dump_ms &&
           (fg_rules_waited_ms(detector) >= due_ms || is_warned);
}

/* The launcher kills the other ranks when the first one exits, so give them all time to poll. */
bool fg_rules_should_exit(const struct fg_detector *detector)
{
    return detector->killed_at_ms &&
           detector->now_ms - detector->killed_at_ms >= poll_interval_ms(detector) + 2 * FG_TICK_MS;
}
