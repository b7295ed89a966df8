/* The functions that forkguard/_job/ calls through ctypes under --stall-after. */

#include <string.h>

#include "adapters/torch_recorder.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "hooks/lifecycle.h"
#include "output/enter.h"
#include "stacks/python/authorship.h"
#include "stalls/calls/channels.h"
#include "stalls/calls/groups.h"
#include "stalls/calls/requests.h"
#include "stalls/calls/sites.h"
#include "stalls/deadlock_watch.h"
#include "stalls/detector.h"
#include "stalls/libc_calls.h"
#include "stalls/report.h"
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

/* "backend" and "recorder_name" identify a group in torch's flight recorder. They may be NULL. */
FG_EXPORT void forkguard_join_group(uint32_t id, int size, int rank, const char *name,
                                    const char *backend, const char *recorder_name)
{
    struct fg_group group = {handle_of(id), handle_of(id), size, rank,
                             .site = fg_call_site_now(FG_PYTHON_CALLER)};
    fg_copy(group.name, sizeof group.name, name);
    if (backend) {
        group.is_on_gpu = strcmp(backend, "nccl") == 0;
        group.recorder_key = fg_torch_recorder_key(backend, recorder_name);
        group.created_us = fg_now_microseconds();
    }
    fg_log_forget_group(group.id);
    fg_group_add(group);
}

FG_EXPORT void forkguard_leave_group(uint32_t id)
{
    fg_group_remove(handle_of(id), handle_of(id));
}

FG_EXPORT void forkguard_follow_recorder(int has_groups)
{
    fg_torch_recorder_follow(has_groups && fg_settings.stall_after_ms);
}

/* The name must never be freed. */
FG_EXPORT void forkguard_set_framework(const char *name)
{
    fg_framework = name;
}

static int number_of(const struct fg_call_slot *slot)
{
    return slot ? (int)(slot - fg_call_slots) + 1 : 0;
}

/* Logs a call and enters it. "name" and "type" must never be freed. Returns the slot's number, for
 * forkguard_leave. The count is in two parts, because ctypes passes an int fastest. */
FG_EXPORT int forkguard_enter(const char *name, int kind, uint32_t group_id, int number, int peer,
                              int tag, const char *type, int count_high, uint32_t count_low,
                              const char *label)
{
    struct fg_group *group = group_id ? fg_group_of(handle_of(group_id)) : NULL;
    struct fg_call call = {.name = name,
                           .type = type,
                           .group = group      ? group->id
                                    : group_id ? FG_UNKNOWN_GROUP
                                               : 0,
                           .number = number,
                           .count = (int64_t)count_high << 32 | count_low,
                           .peer = peer,
                           .tag = tag,
                           .kind = (uint8_t)kind,
                           .state = group && group->is_on_gpu ? FG_END_UNSEEN : FG_ENQUEUED};
    if (group && number > group->calls)
        group->calls = number;
    if (kind == FG_SEND || kind == FG_RECEIVE)
        fg_channel_number(&call, true);
    struct fg_call_slot *slot = fg_call_begin(call, FG_PYTHON_CALLER);
    if (slot && label)
        fg_copy(slot->label, sizeof slot->label, label);
    return number_of(slot);
}

/* Python's handles are kept apart from MPI's. */
static uint64_t request_of(uint32_t handle)
{
    return UINT64_C(1) << 63 | handle;
}

/* Enters a wait for the call that returned this handle. */
FG_EXPORT int forkguard_wait(uint32_t handle)
{
    const struct fg_call *call = fg_request_find(request_of(handle));
    const bool is_open = call && (call->state == FG_ENQUEUED || call->state == FG_END_UNSEEN);
    struct fg_call_slot *slot = fg_call_slot_for(FG_PYTHON_CALLER);
    fg_call_enter(slot,
                  is_open ? call : &(struct fg_call){"wait", .kind = FG_OWN_CALLS, .peer = -1},
                  FG_PYTHON_CALLER);
    fg_request_keep(request_of(handle), &(struct fg_call){.state = FG_DONE});
    return number_of(slot);
}

/* With a handle, the call goes on in the background. */
FG_EXPORT void forkguard_leave(int number, int has_failed, uint32_t handle)
{
    struct fg_call_slot *slot = number && fg_call_slots ? &fg_call_slots[number - 1] : NULL;
    if (slot && handle) {
        fg_request_keep(request_of(handle), &slot->call);
        fg_call_leave(slot, false);
    } else {
        fg_call_end(slot, has_failed);
    }
}

FG_EXPORT void forkguard_expect_wait(int change)
{
    __atomic_add_fetch(&fg_expected_waits, change, __ATOMIC_RELAXED);
}

/* Records the exception that ends the main thread. False if the file is not the user's. */
FG_EXPORT int forkguard_note_exception(const char *summary, const char *file, int line,
                                       const char *function, int takes_any_file)
{
    static struct fg_frame where;
    FG_SCOPED const struct fg_held held = fg_enter();
    if (!takes_any_file && fg_path_authorship(file).author != FG_BY_USER)
        return false;
    where.line = line;
    fg_copy(where.file, sizeof where.file, file);
    fg_copy(where.function, sizeof where.function, function);
    fg_report_exception(summary, &where);
    return true;
}
