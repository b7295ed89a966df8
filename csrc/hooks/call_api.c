/* The functions with which forkguard/_job/collectives/ logs a framework's groups and calls. */

#include <string.h>

#include "adapters/torch_recorder.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "loader/dynamic.h"
#include "output/enter.h"
#include "stacks/python/methods.h"
#include "stalls/calls/channels.h"
#include "stalls/calls/groups.h"
#include "stalls/calls/requests.h"
#include "stalls/calls/sites.h"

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

/* The next three run at every call, where ctypes is too slow, so they are built-in functions. */

static struct {
    long long (*to_number)(void *object);
    const char *(*to_text)(void *object);
    void *(*from_number)(long number);
    void *(*error)(void);
    void *none;
} python;

static const char *text_of(void *object)
{
    return object == python.none ? NULL : python.to_text(object);
}

static void *number_of(const struct fg_call_slot *slot)
{
    return python.from_number(slot ? slot - fg_call_slots + 1 : 0);
}

/* Logs a call and enters it. It takes the fields of recorder.Call, and returns a slot's number. */
static void *enter(void *self, void *const *fields, ssize_t count)
{
    (void)self, (void)count;
    const uint32_t group_id = (uint32_t)python.to_number(fields[2]);
    struct fg_group *group = group_id ? fg_group_of(handle_of(group_id)) : NULL;
    struct fg_call call = {.name = text_of(fields[0]),
                           .kind = (uint8_t)python.to_number(fields[1]),
                           .group = group      ? group->id
                                    : group_id ? FG_UNKNOWN_GROUP
                                               : 0,
                           .number = python.to_number(fields[3]),
                           .peer = (int)python.to_number(fields[4]),
                           .tag = (int)python.to_number(fields[5]),
                           .type = text_of(fields[6]),
                           .count = python.to_number(fields[7]),
                           .state = group && group->is_on_gpu ? FG_END_UNSEEN : FG_ENQUEUED};
    const char *label = text_of(fields[8]);
    if (python.error())
        return NULL;
    if (group && call.number > group->calls)
        group->calls = call.number;
    if (call.kind == FG_SEND || call.kind == FG_RECEIVE)
        fg_channel_number(&call, true);
    struct fg_call_slot *slot = fg_call_begin(call, FG_PYTHON_CALLER);
    if (slot && label)
        fg_copy(slot->label, sizeof slot->label, label);
    return number_of(slot);
}

/* Enters a wait for the call that returned this object. Its address is the request's handle. */
static void *enter_wait(void *self, void *const *work, ssize_t count)
{
    (void)self, (void)count;
    const struct fg_call *call = fg_request_find((uintptr_t)work[0]);
    const bool is_open = call && (call->state == FG_ENQUEUED || call->state == FG_END_UNSEEN);
    struct fg_call_slot *slot = fg_call_slot_for(FG_PYTHON_CALLER);
    fg_call_enter(slot,
                  is_open ? call : &(struct fg_call){"wait", .kind = FG_OWN_CALLS, .peer = -1},
                  FG_PYTHON_CALLER);
    fg_request_keep((uintptr_t)work[0], &(struct fg_call){.state = FG_DONE});
    return number_of(slot);
}

/* It takes the slot's number, whether the call has failed, and the object with which the call goes
 * on in the background, or None. */
static void *leave(void *self, void *const *arguments, ssize_t count)
{
    (void)self, (void)count;
    const long long number = python.to_number(arguments[0]);
    struct fg_call_slot *slot = number && fg_call_slots ? &fg_call_slots[number - 1] : NULL;
    if (slot && arguments[2] != python.none) {
        fg_request_keep((uintptr_t)arguments[2], &slot->call);
        fg_call_leave(slot, false);
    } else {
        fg_call_end(slot, python.to_number(arguments[1]));
    }
    return number_of(NULL);
}

/* Returns the PyMethodDef of one of the three, in their order. */
FG_EXPORT const struct fg_method *forkguard_call_method(int index)
{
    static struct fg_method methods[3];
    python.to_number = (void *)fg_lookup("PyLong_AsLongLong", false);
    python.to_text = (void *)fg_lookup("PyBytes_AsString", false);
    python.from_number = (void *)fg_lookup("PyLong_FromLong", false);
    python.error = (void *)fg_lookup("PyErr_Occurred", false);
    python.none = (void *)fg_lookup("_Py_NoneStruct", false);
    void *const functions[] = {enter, enter_wait, leave};
    methods[index] = (struct fg_method){(uintptr_t)"forkguard", (uintptr_t)functions[index],
                                        FG_METH_FASTCALL, 0};
    return &methods[index];
}
