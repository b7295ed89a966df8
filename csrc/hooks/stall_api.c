/* The functions that forkguard/_job/ calls through ctypes under --stall-after. */

#include "base/procfs.h"
#include "base/settings.h"
#include "hooks/lifecycle.h"
#include "output/enter.h"
#include "stalls/deadlock_watch.h"
#include "stalls/detector.h"
#include "stalls/libc_calls.h"
#include "stalls/watchdog.h"

FG_EXPORT void forkguard_watch(int is_watched, int64_t stall_after_ms, int kills_on_stall)
{
    fg_watchdog_stop();
    fg_settings.stall_after_ms = stall_after_ms;
    fg_settings.kills_on_stall = kills_on_stall;
    fg_settings.is_watched = is_watched || stall_after_ms;
    if (fg_settings.is_watched) {
        FG_SCOPED const struct fg_held held = fg_enter();
        fg_libc_calls_divert();
    }
    fg_watch_late();
}

FG_EXPORT void forkguard_signal_deadlocks(int number)
{
    fg_deadlock_watch_set_signal(number);
}

FG_EXPORT void forkguard_learn_rank(int rank, int world_size)
{
    fg_watchdog_set_rank(rank, world_size);
}

FG_EXPORT void forkguard_adopt_worker(pid_t worker)
{
    if (!fg_settings.is_watched)
        return;
    FG_SCOPED const struct fg_held held = fg_enter();
    fg_descendants_adopt(worker);
}

FG_EXPORT void forkguard_expect_wait(int change)
{
    __atomic_add_fetch(&fg_expected_waits, change, __ATOMIC_RELAXED);
}
