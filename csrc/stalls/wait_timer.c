#include "stalls/waiting.h"

#include <string.h>

#include "hooks/lifecycle.h"
#include "stacks/thread_dump.h"
#include "stalls/activity.h"

static struct fg_standing standing;
static struct {
    uint64_t changes;
    int64_t since_ms;
} lanes_seen[FG_MAX_LANES];
static int64_t main_nanoseconds;

/* What the main thread's present sleep is, once it has been looked at. */
static struct {
    bool is_known;
    const char *name; /* NULL: it is not a wait for other ranks. */
} sleep;

void fg_standing_restart(int64_t now_ms)
{
    standing = (struct fg_standing){.quiet_since_ms = now_ms, .asleep_since_ms = now_ms};
    memset(lanes_seen, 0, sizeof lanes_seen);
    sleep.is_known = false;
}

void fg_standing_postpone(int64_t ms)
{
    standing.quiet_since_ms += ms;
    standing.asleep_since_ms += ms;
    for (size_t i = 0; i < FG_MAX_LANES; i++)
        lanes_seen[i].since_ms += ms;
}

/* DistributedDataParallel waits in C++, where no hook of ours is called. */
static const char *native_wait(void)
{
    const char *name = NULL;
    const struct fg_held held = fg_enter();
    const struct fg_glance *glance = fg_glance_at(0, fg_pid(), true);
    for (size_t i = 0; glance && i < glance->native.depth; i++) {
        const char *symbol = glance->native.symbols[i];
        if (fg_starts_with(symbol, "_ZN4c10d7Reducer"))
            name = "DDP's allreduce";
        else if (!name && fg_starts_with(symbol, "_ZN4c10d") && !strstr(symbol, "Store") &&
                 !strstr(symbol, "detail"))
            name = "a collective of torch's";
    }
    fg_unlock(held);
    return name;
}

static int64_t later(int64_t one, int64_t other)
{
    return one > other ? one : other;
}

/* A thread may listen for messages for the whole life of a healthy job. So a message is awaited
 * only for as long as the rest of the process stands still. */
static int64_t counted_from(const struct fg_lane *lane, const struct fg_step *step,
                            int64_t since_ms)
{
    if (step->kind != FG_MESSAGE)
        return since_ms;
    const bool is_main = lane->thread == fg_pid();
    return later(standing.quiet_since_ms, is_main ? since_ms : standing.asleep_since_ms);
}

static void follow_lanes(int64_t now_ms)
{
    for (size_t i = 0; i < FG_MAX_LANES && fg_lanes[i].thread; i++) {
        const uint64_t changes = __atomic_load_n(&fg_lanes[i].changes, __ATOMIC_ACQUIRE);
        if (changes != lanes_seen[i].changes)
            standing.quiet_since_ms = lanes_seen[i].since_ms = now_ms;
        lanes_seen[i].changes = changes;
    }
    for (size_t i = 0; i < FG_MAX_LANES && fg_lanes[i].thread; i++) {
        if (!(lanes_seen[i].changes & 1))
            continue;
        const struct fg_lane *lane = &fg_lanes[i];
        const struct fg_step step = *fg_lane_step(lane, lanes_seen[i].changes);
        const int64_t since_ms = counted_from(lane, &step, lanes_seen[i].since_ms);
        const bool is_listener = step.kind == FG_MESSAGE && lane->thread != fg_pid();
        if (!standing.waiting.mark || (!is_listener && since_ms <= standing.waiting.since_ms))
            standing.waiting = (struct fg_waiting){step, lane, lanes_seen[i].changes, since_ms};
    }
}

const struct fg_standing *fg_standing_update(int64_t now_ms)
{
    const int64_t nanoseconds = fg_main_thread_nanoseconds();
    if (nanoseconds != main_nanoseconds) {
        standing.asleep_since_ms = now_ms;
        sleep.is_known = false;
    }
    main_nanoseconds = nanoseconds;
    standing.waiting = (struct fg_waiting){0};
    follow_lanes(now_ms);
    if (standing.waiting.mark || !fg_progress_takes_part() ||
        now_ms - standing.asleep_since_ms < FG_ACTIVITY_WINDOW_MS)
        return &standing;
    if (!sleep.is_known)
        sleep = (typeof(sleep)){true, native_wait()};
    if (sleep.name)
        standing.waiting = (struct fg_waiting){.step = {.name = sleep.name, .peer = -1},
                                               .mark = (uint64_t)nanoseconds,
                                               .since_ms = standing.asleep_since_ms};
    return &standing;
}

enum fg_wait_outcome fg_waiting_outcome(const struct fg_waiting *waiting)
{
    if (!waiting->lane)
        return waiting->mark == (uint64_t)fg_main_thread_nanoseconds() ? FG_STILL_WAITING
                                                                       : FG_ARRIVED;
    if (__atomic_load_n(&waiting->lane->changes, __ATOMIC_ACQUIRE) == waiting->mark)
        return FG_STILL_WAITING;
    return waiting->lane->failed_at == waiting->mark + 1 ? FG_FAILED : FG_ARRIVED;
}
