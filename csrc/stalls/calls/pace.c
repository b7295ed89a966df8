#include "stalls/calls/pace.h"

#include <sys/param.h>
#include <time.h>

#include "loader/dynamic.h"

#define SLICES 32

static int (*read_clock)(clockid_t clock, struct timespec *time);

static struct {
    int64_t began_ns, last_wait_ns;
    uint64_t steps;
    int shift; /* A slice holds 1 << shift steps. */
    int64_t waited_ns[SLICES];
} pace;

void fg_pace_start(void)
{
    read_clock = read_clock ?: (void *)fg_lookup("clock_gettime", false);
}

static int64_t nanoseconds_of(clockid_t clock)
{
    struct timespec now = {0};
    if (read_clock)
        read_clock(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t fg_coarse_ns(void)
{
    return nanoseconds_of(CLOCK_MONOTONIC_COARSE);
}

int64_t fg_precise_ns(void)
{
    return nanoseconds_of(CLOCK_MONOTONIC);
}

static __attribute__((noinline)) void widen_slices(void)
{
    for (size_t i = 0; i < SLICES; i++)
        pace.waited_ns[i] = i < SLICES / 2 ? pace.waited_ns[2 * i] + pace.waited_ns[2 * i + 1] : 0;
    pace.shift++;
}

void fg_pace_step(void)
{
    pace.began_ns = pace.began_ns ?: fg_coarse_ns();
    if (++pace.steps >> pace.shift >= SLICES)
        widen_slices();
}

void fg_pace_add_wait(int64_t began_coarse_ns)
{
    const int64_t now_ns = fg_coarse_ns();
    if (!pace.began_ns || now_ns == began_coarse_ns)
        return;
    pace.waited_ns[(pace.steps >> pace.shift) % SLICES] +=
        now_ns - MAX(began_coarse_ns, pace.last_wait_ns);
    pace.last_wait_ns = now_ns;
}

void fg_pace_write(struct fg_text *json)
{
    if (!pace.began_ns)
        return;
    fg_json_open(json, "pace", '{');
    fg_json_number(json, "elapsed_ms", (fg_coarse_ns() - pace.began_ns) / 1000000);
    fg_json_number(json, "calls_in_slice", INT64_C(1) << pace.shift);
    fg_json_open(json, "waited_ms", '[');
    for (size_t i = 0; i <= pace.steps >> pace.shift && i < SLICES; i++)
        fg_json_number(json, NULL, MAX(0, pace.waited_ns[i] / 1000000));
    fg_json_close(json, ']');
    fg_json_close(json, '}');
}

void fg_pace_forget(void)
{
    pace = (typeof(pace)){0};
}
