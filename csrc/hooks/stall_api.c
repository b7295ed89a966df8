/* The functions that forkguard/_job/ calls through ctypes under --stall-after. */

#include "base/procfs.h"
#include "base/settings.h"
#include "hooks/lifecycle.h"
#include "stalls/call_tracker.h"
#include "stalls/deadlock_watch.h"
#include "stalls/groups.h"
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

/* Maps the id of a group from Python into a range that no MPI handle uses. */
static uint64_t handle_of(uint32_t group)
{
    return UINT64_C(1) << 63 | UINT64_C(1) << 40 | group;
}

/* A size of 0 leaves the group. */
FG_EXPORT void forkguard_join_group(uint32_t group, int size, int rank)
{
    const uint64_t handle = handle_of(group);
    if (!size)
        fg_group_remove(handle, handle);
    else
        fg_group_add((struct fg_group){.handle = handle, .id = handle, .size = size, .rank = rank});
}

/* "name" must never be freed. Returns the slot number to pass to forkguard_leave. */
FG_EXPORT int forkguard_enter(const char *name, int kind, uint32_t group_id, int number, int peer,
                              const char *label)
{
    struct fg_group *group = group_id ? fg_group_of(handle_of(group_id)) : NULL;
    if (group && number > group->calls)
        group->calls = number;
    const struct fg_call call = {.name = name,
                                 .kind = (uint8_t)kind,
                                 .group = group      ? group->id
                                          : group_id ? FG_UNKNOWN_GROUP
                                                     : 0,
                                 .number = number,
                                 .peer = peer};
    struct fg_call_slot *slot = fg_call_enter(call, 0, FG_OUTERMOST);
    if (slot && label)
        fg_copy(slot->label, sizeof slot->label, label);
    return slot ? (int)(slot - fg_call_slots) + 1 : 0;
}

FG_EXPORT void forkguard_leave(int slot, int has_failed)
{
    fg_call_leave(slot ? &fg_call_slots[slot - 1] : NULL, has_failed);
}
