/* Runs the real detector.c, rules.c and kill_rule.c for two ranks on a fake clock, with everything
 * below them faked. Rank 0 waits in a call from START_MS on, and rank 1 is missing. Variables in
 * the environment set the scenario. Each output line is: milliseconds since START_MS, rank, event.
 */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "stalls/calls/gpu.h"
#include "stalls/detector.h"
#include "stalls/report.h"
#include "stalls/reporter.h"
#include "stalls/watchdog.h"

#define START_MS 1000000
#define NEVER (INT64_MAX / 2)

typeof(fg_settings) fg_settings;
struct fg_library_warning fg_library_warning;
struct fg_gpu_calls fg_gpu_calls;

static const char *const doings[] = {"idle",      "sleeping", "spinning",
                                     "computing", "calling",  "transferring"};

static struct rank {
    struct fg_detector detector;
    struct fg_library_warning warning;
    int64_t due_ms, seen_changes;
} ranks[2];
static int rank;
static int64_t now_ms = START_MS;

static struct directory {
    struct fg_announcement announcement;
    int64_t claimed_stall, stamps[FG_STAMP_COUNT];
    struct fg_answer_to_stall answers[2];
} directories[2];

static int64_t option(const char *name, int64_t fallback)
{
    return getenv(name) ? atoll(getenv(name)) : fallback;
}

static bool is_past(const char *name)
{
    return now_ms - START_MS >= option(name, NEVER);
}

static void print(const char *event, const char *detail)
{
    printf("%ld %d %s%s\n", (long)(now_ms - START_MS), rank, event, detail);
}

/* The process. */

int64_t fg_uptime_ms(void)
{
    return now_ms;
}

pid_t fg_pid(void)
{
    return 100 + rank;
}

struct fg_rank fg_watchdog_rank(void)
{
    return (struct fg_rank){rank, (int)option("world_size", 2)};
}

/* The launcher then kills the other rank. */
void fg_watchdog_exit_rank(void)
{
    print("exit", "");
    exit(0);
}

bool fg_rank_is_restarted(void)
{
    return false;
}

int64_t fg_group_short_id(uint64_t id)
{
    return (int64_t)id;
}

bool fg_calls_have_started(void)
{
    return true;
}

bool fg_deadlocks_stand(void)
{
    return rank == 1 && option("deadlocked_child", 0);
}

static bool is_in_cuda(void)
{
    return getenv(rank ? "gpu_calls_of_1" : "gpu_calls_of_0");
}

void fg_waits_update(struct fg_waits *waits, int64_t at_ms, int64_t suspended_ms)
{
    const int64_t period_ms = option("calls_every", NEVER);
    const bool is_waiter = rank == 0 && !option("nobody_waits", 0) && !getenv("warns_every");
    waits->quiet_since_ms += suspended_ms;
    waits->asleep_since_ms = at_ms;
    waits->has_made_calls = true;
    if (is_past("arrives_at") || (rank == 1 && at_ms - waits->quiet_since_ms >= period_ms))
        waits->quiet_since_ms = at_ms;
    waits->current = (struct fg_call_wait){0};
    waits->is_on_gpu = is_in_cuda();
    if ((is_waiter || is_in_cuda()) && !is_past("arrives_at"))
        waits->current = (struct fg_call_wait){
            .call.count = option("elements", 1), .id = 1, .since_ms = waits->quiet_since_ms};
    fg_gpu_calls.count = option(rank ? "gpu_calls_of_1" : "gpu_calls_of_0", 0);
    fg_gpu_calls.balance = (uint32_t)(rank ? -fg_gpu_calls.count : fg_gpu_calls.count);
}

enum fg_outcome fg_wait_outcome(const struct fg_waits *waits, const struct fg_call_wait *wait)
{
    (void)waits, (void)wait;
    return is_past("arrives_at") ? FG_CLEARED : FG_STILL_WAITING;
}

void fg_activity_sample(struct fg_activity *activity, const struct fg_waits *waits, int64_t at_ms,
                        bool is_first)
{
    (void)waits;
    const char *doing = getenv(rank ? "activity" : "waiters_activity") ?: "idle";
    activity->sampled_ms = at_ms;
    if (is_first || is_past("idle_from"))
        return;
    if (!strcmp(doing, "transferring"))
        activity->data_ms = at_ms;
    if (!strcmp(doing, "computing"))
        activity->computing_ms = at_ms;
    if (!strcmp(doing, "spinning"))
        activity->spinning_ms = at_ms;
    if (!strcmp(doing, "sleeping"))
        activity->sleep_ms = activity->long_sleep_ms = at_ms;
}

/* The control files. */

static struct directory *directory(void)
{
    return &directories[option("unshared", 0) ? rank : 0];
}

bool fg_registry_is_complete(void)
{
    return !option("unshared", 0);
}

bool fg_has_supervisor(void)
{
    return !getenv("reporter_takes");
}

int64_t fg_stamp_read(enum fg_stamp stamp)
{
    if (option("prints_reads", 0))
        print("read", "");
    return stamp == FG_REQUEST_STAMP ? -1 : directory()->stamps[stamp];
}

int64_t fg_stamp_update(enum fg_stamp stamp)
{
    return ++directory()->stamps[stamp];
}

bool fg_control_files_have_changed(void)
{
    const int64_t seen = ranks[rank].seen_changes;
    return seen != (ranks[rank].seen_changes = directory()->stamps[FG_CHANGES_STAMP]);
}

void fg_announcement_read(struct fg_announcement *announcement)
{
    if (directory()->announcement.stall >= announcement->stall)
        *announcement = directory()->announcement;
}

void fg_announcement_write(const struct fg_announcement *announcement)
{
    directory()->announcement = *announcement;
    fg_stamp_update(FG_CHANGES_STAMP);
}

bool fg_stall_number_claim(int64_t *stall)
{
    const bool is_free = *stall > directory()->claimed_stall;
    directory()->claimed_stall = *stall;
    return is_free;
}

bool fg_stop_claim(void)
{
    return true;
}

void fg_answer_write(int of_rank, const struct fg_answer_to_stall *answer)
{
    directory()->answers[of_rank] = *answer;
}

/* Every further rank of a large world answers as rank 1 does. */
struct fg_answer_to_stall fg_answer_read(int of_rank)
{
    return directory()->answers[of_rank > 0];
}

/* The output. */

static int64_t reporter_ends_ms;

bool fg_reporter_is_available(void)
{
    return true;
}

void fg_reporter_start(const char *occasion)
{
    print("reporter-", occasion);
    reporter_ends_ms = now_ms + option("reporter_takes", 0);
}

enum fg_helper_state fg_reporter_poll(void)
{
    return now_ms < reporter_ends_ms ? FG_HELPER_RUNS : FG_HELPER_IDLE;
}

void fg_report_start(void)
{
}

void fg_report_calls(void)
{
}

void fg_report_exit(int status)
{
    (void)status;
}

bool fg_report_must_print(const struct fg_detector *detector)
{
    (void)detector;
    return false;
}

void fg_report_print(const struct fg_dump *dump)
{
    (void)dump;
}

void fg_report_progress(void)
{
    print("progress", "");
}

void fg_report_resumed(void)
{
    print("resumed", "");
}

void fg_report_event(const struct fg_detector *detector, int64_t stall, enum fg_outcome outcome,
                     int64_t waited_ms)
{
    (void)detector, (void)stall, (void)waited_ms;
    print((const char *[]){"began", "cleared", "failed", "killed"}[outcome], "");
}

void fg_report_dump(const struct fg_dump *dump)
{
    if (dump->reason == FG_FOR_IDLENESS)
        print("no-progress", "");
    else if (fg_rules_is_waiting(dump->detector))
        print("waiting", "");
    else
        print(doings[dump->response.doing], dump->response.is_overdue ? "-overdue" : "");
}

/* As Horovod does on rank 0, where a TensorFlow graph hides the wait itself. */
static void warn_if_due(struct fg_library_warning *warning)
{
    warning->period_ms = option("warns_every", NEVER);
    warning->is_period_shortened = true;
    if (is_past("arrives_at") || now_ms - (warning->last_ms ?: START_MS) < warning->period_ms)
        return;
    warning->last_ms = now_ms;
    warning->first_ms = warning->first_ms ?: now_ms;
}

int main(void)
{
    fg_settings.stall_after_ms = option("limit", 0);
    fg_settings.kills_on_stall = option("kills", 1);
    if (option("stale_announcement", 0))
        directories[0] = (struct directory){{.stall = 1, .phase = FG_STALLED}, .claimed_stall = 1};
    ranks[0].due_ms = START_MS;
    ranks[1].due_ms = START_MS + option("starts_at", 1);
    while (!is_past("ends_at")) {
        rank = ranks[1].due_ms < ranks[0].due_ms;
        struct rank *own = &ranks[rank];
        now_ms = own->due_ms;
        if (is_past("suspended_at") && !is_past("resumed_at")) {
            own->due_ms = START_MS + option("resumed_at", 0);
            continue;
        }
        if (!own->detector.warning) {
            fg_detector_begin(&own->detector);
            own->detector.warning = &own->warning;
        }
        if (rank == 0)
            warn_if_due(&own->warning);
        fg_expected_waits = rank == 1 && getenv("expects_until") && !is_past("expects_until");
        fg_detector_tick(&own->detector);
        own->due_ms = rank == 1 && is_past("frozen_from") ? NEVER : now_ms + FG_TICK_MS;
    }
}
