#include "stalls/rules.h"

#include <sys/param.h>

#define MAX_POLL_INTERVAL_MS 1500
#define LONGEST_SAMPLE_INTERVAL_MS 2000
#define LONGEST_WAIT_FOR_BASELINE_MS 1000
#define MAX_BUSY_UNPROMPTED_DUMPS 8
#define MAX_PROMPT_IDLE_DUMPS 8
/* Shared memory and RDMA have no counters, so a large call gets the time for 8-byte elements at
 * 10 MB/s. */
#define SLOWEST_ELEMENTS_PER_MS 1250

int64_t fg_sample_interval_ms(int64_t limit_ms)
{
    return MIN(MAX(limit_ms / 8, FG_TICK_MS), LONGEST_SAMPLE_INTERVAL_MS);
}

int64_t fg_rules_advance(struct fg_detector *detector, int64_t now_ms)
{
    const int64_t elapsed_ms = now_ms - detector->now_ms;
    detector->now_ms = now_ms;
    /* A slow file server can make the tick itself long, so that part gets a wider margin. */
    if (now_ms - detector->last_tick_end_ms <= FG_RESPONSE_MS && elapsed_ms <= 5 * FG_RESPONSE_MS)
        return 0;
    const int64_t suspended_ms = elapsed_ms - FG_TICK_MS;
    struct fg_activity *activity = &detector->activity;
    int64_t *const times[] = {&detector->stall.read_at_ms, &detector->stall.began_ms,
                              &detector->own.since_ms,     &detector->expected_ms,
                              &activity->data_ms,          &activity->computing_ms,
                              &activity->spinning_ms,      &activity->long_sleep_ms,
                              &activity->sleep_ms,         &activity->moved_ms};
    for (size_t i = 0; i < FG_COUNT(times); i++)
        *times[i] += *times[i] ? suspended_ms : 0;
    detector->baseline_ms = 0;
    detector->stall.tally = (struct fg_tally){0}; /* The others may resume later than this rank. */
    return suspended_ms;
}

static bool is_within(const struct fg_detector *detector, int64_t time_ms, int64_t window_ms)
{
    return time_ms && detector->now_ms - time_ms < window_ms;
}

static int64_t progress_ms(const struct fg_detector *detector)
{
    const struct fg_activity *activity = &detector->activity;
    return MAX(MAX(MAX(activity->data_ms, activity->moved_ms), detector->waits.quiet_since_ms),
               MAX(activity->computing_ms, activity->spinning_ms));
}

static int64_t idle_for_ms(const struct fg_detector *detector)
{
    return detector->now_ms - MAX(progress_ms(detector), detector->expected_ms);
}

/* The more ranks share one file server, the less often each of them polls it. */
int64_t fg_rules_poll_interval_ms(const struct fg_detector *detector)
{
    return MIN(MAX(detector->world_size, 0) / 5, MAX_POLL_INTERVAL_MS);
}

bool fg_rules_must_poll(const struct fg_detector *detector)
{
    const struct fg_call_wait *wait = &detector->waits.current;
    const int64_t since_ms = wait->id ? wait->since_ms : progress_ms(detector);
    const bool is_held_up =
        detector->limit_ms && detector->now_ms - since_ms >= detector->limit_ms / 4;
    /* A process that stays idle has said so, and may idle for days. */
    const bool is_launcher = detector->activity.has_watched_descendants && !detector->is_rank;
    return fg_rules_is_stalled(detector) || detector->warning->first_ms ||
           (is_held_up && (wait->id || !(detector->idle.since_ms || is_launcher)));
}

bool fg_rules_is_sample_due(const struct fg_detector *detector)
{
    const int64_t interval_ms = fg_sample_interval_ms(detector->limit_ms);
    const int64_t quiet_ms = detector->now_ms - detector->waits.quiet_since_ms;
    if (detector->baseline_ms <= detector->waits.quiet_since_ms)
        return detector->limit_ms && quiet_ms >= MIN(interval_ms, LONGEST_WAIT_FOR_BASELINE_MS);
    return detector->now_ms - detector->activity.sampled_ms >= interval_ms;
}

int64_t fg_rules_waited_ms(const struct fg_detector *detector)
{
    const struct fg_call_wait *wait = &detector->waits.current;
    return wait->id ? detector->now_ms - MAX(wait->since_ms, detector->expected_ms) : 0;
}

int64_t fg_rules_warned_ms(const struct fg_detector *detector)
{
    const struct fg_library_warning *warning = detector->warning;
    const bool has_stopped = !warning->is_fatal && !is_within(detector, warning->last_ms,
                                                              warning->period_ms + FG_RESPONSE_MS);
    if (!warning->first_ms || has_stopped)
        return 0;
    return MIN(warning->last_ms - warning->first_ms + warning->period_ms + 1,
               detector->expected_ms ? detector->now_ms - detector->expected_ms + 1 : INT64_MAX);
}

int64_t fg_rules_stalled_ms(const struct fg_detector *detector)
{
    const int64_t response_ms = fg_rules_poll_interval_ms(detector) + FG_RESPONSE_MS;
    /* Only a recent warning shows that the library is still stalled. */
    const bool is_warned = is_within(detector, detector->warning->last_ms, 2 * response_ms);
    return MAX(MAX(fg_rules_waited_ms(detector), is_warned ? fg_rules_warned_ms(detector) : 0),
               detector->has_deadlocked_child ? idle_for_ms(detector) : 0);
}

bool fg_rules_is_waiting(const struct fg_detector *detector)
{
    const struct fg_call_wait *wait = &detector->waits.current;
    return wait->id && detector->now_ms - wait->since_ms >=
                           MIN(FG_SHORTEST_WAIT_MS, detector->limit_ms ?: FG_SHORTEST_WAIT_MS);
}

bool fg_rules_is_stalled(const struct fg_detector *detector)
{
    return detector->announcement.phase != FG_NO_STALL &&
           detector->announcement.stall > detector->stale_stall;
}

static bool has_been_measured(const struct fg_detector *detector)
{
    return detector->baseline_ms > detector->waits.quiet_since_ms &&
           detector->activity.sampled_ms > detector->baseline_ms;
}

enum fg_doing fg_rules_doing(const struct fg_detector *detector, int64_t window_ms)
{
    const struct fg_activity *activity = &detector->activity;
    window_ms = MAX(window_ms, 2 * fg_sample_interval_ms(detector->limit_ms) + FG_TICK_MS);
    /* Some ranks keep working, with calls that are far apart. */
    const int64_t last_call_ms = detector->waits.quiet_since_ms;
    const bool keeps_calling = fg_rules_is_stalled(detector) &&
                               last_call_ms > detector->stall.began_ms + FG_SHORTEST_WAIT_MS &&
                               is_within(detector, last_call_ms, detector->limit_ms);
    if (is_within(detector, activity->data_ms, window_ms))
        return FG_TRANSFERRING;
    if (!has_been_measured(detector))
        return detector->waits.has_made_calls ? FG_CALLING : FG_COMPUTING;
    if (is_within(detector, activity->computing_ms, window_ms))
        return FG_COMPUTING;
    if (is_within(detector, activity->spinning_ms, window_ms))
        return FG_SPINNING;
    if (keeps_calling && detector->waits.has_made_calls)
        return FG_CALLING;
    return is_within(detector, activity->long_sleep_ms, window_ms) ? FG_SLEEPING : FG_IDLE;
}

enum fg_vote fg_rules_vote(const struct fg_detector *detector)
{
    const struct fg_activity *activity = &detector->activity;
    const int64_t data_ms =
        MAX(MAX(activity->data_ms, detector->waits.quiet_since_ms), detector->expected_ms);
    const int64_t work_ms =
        MAX(MAX(activity->computing_ms, activity->spinning_ms), activity->sleep_ms);
    if (is_within(detector, data_ms, detector->limit_ms))
        return FG_MOVES_DATA;
    const bool may_transfer =
        fg_rules_is_waiting(detector) && !detector->waits.is_on_gpu &&
        detector->waits.current.call.count / SLOWEST_ELEMENTS_PER_MS > fg_rules_waited_ms(detector);
    const int64_t window_ms = MAX(detector->limit_ms, 3 * FG_TICK_MS);
    return is_within(detector, work_ms, window_ms) || may_transfer || !has_been_measured(detector)
               ? FG_MAY_WORK
               : FG_BLOCKED;
}

bool fg_rules_is_limit_reached(const struct fg_detector *detector)
{
    const bool is_warned = fg_rules_warned_ms(detector) &&
                           !detector->warning->is_period_shortened &&
                           !is_within(detector, detector->expected_ms, detector->limit_ms);
    return !detector->own.number &&
           (fg_rules_stalled_ms(detector) >= detector->limit_ms || is_warned);
}

bool fg_rules_is_announced(const struct fg_detector *detector)
{
    /* A stall that was announced before this wait began belongs to an earlier wait. */
    const bool is_for_earlier_wait =
        detector->stall.number == detector->announcement.stall &&
        fg_rules_waited_ms(detector) >= detector->limit_ms &&
        detector->stall.read_at_ms + FG_SHORTEST_WAIT_MS < detector->waits.current.since_ms;
    return fg_rules_is_stalled(detector) &&
           (!is_for_earlier_wait || detector->announcement.phase >= FG_KILLING);
}

void fg_rules_follow_announcement(struct fg_detector *detector)
{
    const struct fg_announcement *announcement = &detector->announcement;
    const int64_t now_ms = detector->now_ms;
    if (!fg_rules_is_stalled(detector))
        return;
    const bool must_exit = detector->is_rank || detector->has_deadlocked_child;
    if (must_exit && announcement->phase >= FG_KILLING && !detector->killed_at_ms)
        detector->killed_at_ms = now_ms;
    if (detector->stall.number != announcement->stall)
        detector->stall = (typeof(detector->stall)){.number = announcement->stall,
                                                    .read_at_ms = now_ms,
                                                    .began_ms = now_ms - announcement->waited_ms};
}

/* A little before the kill, so that the last report shows it. */
static bool is_overdue(const struct fg_detector *detector, enum fg_doing doing, int64_t late_ms)
{
    const int64_t early_ms = fg_rules_poll_interval_ms(detector) + FG_RESPONSE_MS;
    return doing > FG_IDLE && doing < FG_CALLING &&
           late_ms + early_ms >= FG_LIMITS_FOR_WORK * detector->limit_ms;
}

struct fg_response fg_rules_respond_to_stall(struct fg_detector *detector)
{
    typeof(detector->stall) *stall = &detector->stall;
    const bool is_waiting = fg_rules_is_waiting(detector);
    const int64_t late_ms = detector->now_ms - MAX(stall->began_ms, detector->waits.quiet_since_ms);
    struct fg_response response = {.doing = fg_rules_doing(detector, detector->limit_ms / 2)};
    response.is_overdue = !is_waiting && is_overdue(detector, response.doing, late_ms);
    const bool is_slow = !is_waiting && response.doing > FG_IDLE && !response.is_overdue;
    const bool has_changed = stall->dumped_as_slow || is_waiting != stall->dumped_as_waiting;
    response.needs_dump = !stall->has_dump || (has_changed && !is_slow);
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

struct fg_response fg_rules_respond_unprompted(struct fg_detector *detector)
{
    typeof(detector->unprompted) *unprompted = &detector->unprompted;
    const int64_t quiet_ms = detector->now_ms - detector->waits.quiet_since_ms;
    const enum fg_doing doing = fg_rules_doing(detector, detector->limit_ms / 2);
    unprompted->next_ms = detector->now_ms + quiet_ms; /* The interval doubles each time. */
    if (detector->now_ms - detector->waits.asleep_since_ms >= detector->limit_ms)
        unprompted->asleep_since_ms = detector->waits.asleep_since_ms;
    /* If every training step is long, do not fill the log: report only a much longer one. */
    if (doing > FG_IDLE && unprompted->busy_count++ >= MAX_BUSY_UNPROMPTED_DUMPS &&
        quiet_ms < unprompted->longest_quiet_ms * 3 / 2)
        return (struct fg_response){.needs_dump = false};
    unprompted->longest_quiet_ms = MAX(unprompted->longest_quiet_ms, quiet_ms);
    unprompted->is_current = true;
    return (struct fg_response){doing, is_overdue(detector, doing, quiet_ms), .needs_dump = true};
}

bool fg_rules_has_resumed(struct fg_detector *detector)
{
    const bool has_resumed = detector->unprompted.is_current &&
                             detector->waits.quiet_since_ms != detector->unprompted.quiet_since_ms;
    detector->unprompted.is_current &= !has_resumed;
    return has_resumed;
}

/* A process that is often idle, such as a server, needs twice as long each time. */
bool fg_rules_has_become_idle(struct fg_detector *detector)
{
    const int doublings = MIN(MAX(detector->idle.count - MAX_PROMPT_IDLE_DUMPS, 0), 20);
    const bool is_launcher =
        detector->activity.has_watched_descendants && !detector->waits.has_made_calls;
    if (!detector->limit_ms || detector->idle.since_ms || is_launcher ||
        idle_for_ms(detector) < detector->limit_ms << doublings || !has_been_measured(detector) ||
        fg_rules_is_waiting(detector) || fg_rules_is_stalled(detector))
        return false;
    detector->idle.since_ms = detector->now_ms;
    detector->idle.count++;
    return true;
}

bool fg_rules_has_left_idle(struct fg_detector *detector)
{
    if (!detector->idle.since_ms || idle_for_ms(detector) >= detector->limit_ms)
        return false;
    detector->idle.since_ms = detector->idle.report_due_ms = 0;
    return true;
}

/* The launcher kills the other ranks when the first one exits, so give them all time to poll. */
bool fg_rules_should_exit(const struct fg_detector *detector)
{
    return detector->killed_at_ms && detector->now_ms - detector->killed_at_ms >=
                                         fg_rules_poll_interval_ms(detector) + 2 * FG_TICK_MS;
}
