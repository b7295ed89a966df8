/* Runs the real detector.c and rules.c for two ranks on a fake clock, with everything below them
 * faked. Rank 0 waits in a call from START_MS on, and rank 1 is missing. Variables in the
 * environment set the scenario. Each output line is: milliseconds since START_MS, rank, event. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "output/enter.h"
#include "stalls/detector.h"
#include "stalls/calls/groups.h"
#include "stalls/report.h"
#include "stalls/watchdog.h"

#define START_MS 1000000
#define NEVER (INT64_MAX / 2)

typeof(fg_settings) fg_settings;
struct fg_library_warning fg_library_warning;

static const char *const activities[] = {"measuring", "idle",         "spinning", "sleeping",
                                         "computing", "transferring", "calling"};

static struct rank {
    struct fg_detector detector;
    struct fg_library_warning warning;
    int64_t due_ms, window_began_ms;
} ranks[2];
static int rank;
static int64_t now_ms = START_MS;

static struct directory {
    struct fg_announcement announcement;
    int64_t claimed_stall;
    int64_t busy_stamps[2], heartbeats[2]; /* the newest, and the one before it */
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

int64_t fg_uptime_ms(void)
{
    return now_ms;
}

struct fg_held fg_enter(void)
{
    return (struct fg_held){0};
}

void fg_unlock(const struct fg_held *held)
{
    (void)held;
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

int64_t fg_group_short_id(uint64_t id)
{
    return (int64_t)id;
}

bool fg_calls_have_started(void)
{
    return true;
}

void fg_waits_update(struct fg_waits *waits, int64_t at_ms, int64_t suspended_ms)
{
    const int64_t period_ms = option("calls_every", NEVER);
    waits->quiet_since_ms += suspended_ms;
    waits->asleep_since_ms = at_ms;
    waits->has_made_calls = !option("in_init", 0);
    if (is_past("arrives_at") || (rank == 1 && at_ms - waits->quiet_since_ms >= period_ms))
        waits->quiet_since_ms = at_ms;
    waits->current = (struct fg_call_wait){0};
    if (rank == 0 && !is_past("arrives_at") && !getenv("warns_every"))
        waits->current = (struct fg_call_wait){.call.kind = option("in_init", 0) ? FG_START : 0,
                                               .id = 1,
                                               .since_ms = waits->quiet_since_ms};
}

enum fg_outcome fg_wait_outcome(const struct fg_call_wait *wait)
{
    (void)wait;
    return is_past("arrives_at") ? FG_CLEARED : FG_STILL_WAITING;
}

void fg_activity_reset(void)
{
    ranks[rank].window_began_ms = 0;
}

enum fg_activity fg_activity_sample(int64_t at_ms, int64_t last_call_ms)
{
    (void)last_call_ms;
    ranks[rank].window_began_ms = ranks[rank].window_began_ms ?: at_ms;
    if (at_ms - ranks[rank].window_began_ms < FG_ACTIVITY_WINDOW_MS)
        return FG_STILL_MEASURING;
    fg_activity_reset();
    for (size_t i = 0; rank == 1 && !is_past("idle_from") && i < FG_COUNT(activities); i++) {
        if (strcmp(activities[i], getenv("activity") ?: "idle") == 0)
            return i;
    }
    return FG_IDLE;
}

static struct directory *directory(void)
{
    return &directories[option("unshared", 0) ? rank : 0];
}

bool fg_registry_is_complete(void)
{
    return !option("unshared", 0);
}

bool fg_control_files_are_deleted(void)
{
    return option("deleted", 0);
}

void fg_announcement_read(struct fg_announcement *announcement)
{
    if (directory()->announcement.stall >= announcement->stall)
        *announcement = directory()->announcement;
}

void fg_announcement_write(const struct fg_announcement *announcement)
{
    directory()->announcement = *announcement;
}

bool fg_stall_number_claim(int64_t *stall)
{
    const bool is_free = *stall > directory()->claimed_stall;
    directory()->claimed_stall = *stall;
    return is_free;
}

static int64_t *stamps_of(const char *name)
{
    return strcmp(name, FG_BUSY_FILE) == 0 ? directory()->busy_stamps : directory()->heartbeats;
}

/* A slow dump runs ahead of the other rank's clock, which must not see a stamp from its future. */
int64_t fg_stamp_read(const char *name)
{
    const int64_t *stamps = stamps_of(name);
    return strcmp(name, FG_REQUEST_FILE) == 0 ? -1 : stamps[stamps[0] / 2 > now_ms];
}

void fg_stamp_update(const char *name, bool is_dumping)
{
    int64_t *stamps = stamps_of(name);
    stamps[1] = stamps[0];
    stamps[0] = now_ms * 2 + is_dumping;
}

void fg_report_start(void)
{
}

void fg_report_exit(int status)
{
    (void)status;
}

void fg_report_resumed(void)
{
    print("resumed", "");
}

void fg_report_event(int64_t stall, enum fg_outcome outcome, int64_t waited_ms)
{
    (void)stall, (void)waited_ms;
    print((const char *[]){"began", "cleared", "failed", "killed"}[outcome], "");
}

void fg_report_dump(const struct fg_dump *dump)
{
    now_ms += rank == 1 ? option("dump_takes", 0) : 0;
    if (fg_rules_is_waiting(dump->detector))
        print("waiting", "");
    else
        print(activities[dump->activity], dump->is_overdue ? "-overdue" : "");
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
        const int64_t pause_ms = fg_detector_tick(&own->detector);
        own->due_ms = now_ms + pause_ms;
    }
}
