#include "adapters/mpi/tracking.h"

#include <sys/param.h>

#include "adapters/mpi/groups.h"
#include "adapters/mpi/handles.h"
#include "stalls/calls/channels.h"
#include "stalls/calls/requests.h"
#include "stalls/calls/sites.h"

/* After MPI's system calls, the CPU mispredicts the return from each frame of ours. */
#define WITHOUT_A_FRAME inline __attribute__((always_inline))

FG_THREAD_LOCAL struct fg_mpi_entry fg_mpi_entry;

struct fg_mpi_call {
    struct fg_mpi_entry entry; /* a copy, since MPI's own calls overwrite the thread's */
    fg_word arguments[13];
};

static WITHOUT_A_FRAME int call_real(const struct fg_mpi_call *call)
{
    const fg_word *word = call->arguments;
    return call->entry.real(word[1], word[2], word[3], word[4], word[5], word[6], word[7], word[8],
                            word[9], word[10], word[11], word[12]);
}

static uintptr_t group_handle(const struct fg_mpi_call *call)
{
    const struct fg_mpi_function *function = call->entry.function;
    const fg_word argument = call->arguments[function->group];
    return function->frees_group ? fg_mpi_handle_at(argument, function->on)
                                 : fg_mpi_handle(argument, function->on);
}

static struct fg_group *group_of(const struct fg_mpi_call *call)
{
    const struct fg_mpi_function *function = call->entry.function;
    if (!function->group)
        return function->has_unknown_members ? &fg_mpi_unknown_group : NULL;
    /* Do not query a communicator first seen as it is freed: MPI_Finalize may be running. */
    if (function->on != FG_MPI_COMMUNICATOR || function->frees_group)
        return fg_group_of(group_handle(call)) ?: &fg_mpi_unknown_group;
    return fg_mpi_group_of(call->arguments[function->group]);
}

static void set_peer(struct fg_call *row, const struct fg_group *group, int peer)
{
    row->peer = peer >= 0 && group->id != FG_UNKNOWN_GROUP ? group->first_peer + peer : -1;
    if (peer == fg_mpi.no_process)
        row->state = FG_DONE;
}

static struct fg_call describe(const struct fg_mpi_call *call, struct fg_group *group)
{
    const struct fg_mpi_function *function = call->entry.function;
    const fg_word *arguments = call->arguments;
    struct fg_call row = {.name = function->name,
                          .kind = function->kind,
                          .group = group ? group->id : 0,
                          .peer = -1,
                          .tag = (int)arguments[function->tag]};
    if (row.kind == FG_COLLECTIVE && group->id != FG_UNKNOWN_GROUP)
        row.number = ++group->calls;
    /* The two sides of an intercommunicator pass different roots and counts. */
    if (row.kind == FG_COLLECTIVE && group->is_intercommunicator)
        return row;
    if (function->peer)
        set_peer(&row, group, (int)arguments[function->peer]);
    if (function->count) {
        const fg_word count = arguments[function->count];
        row.count = call->entry.has_large_counts ? (int64_t)count : (int)count;
        row.type = fg_mpi_type_name(arguments[function->count + 1]);
    }
    return row;
}

static void post(struct fg_call_slot *slot, struct fg_call *row, struct fg_caller caller)
{
    if (row->state == FG_DONE) /* Its peer is MPI_PROC_NULL. */
        return;
    if (row->kind == FG_SEND || row->kind == FG_RECEIVE)
        fg_channel_number(row, true);
    fg_call_post(slot, row, caller);
}

static uint64_t request_at(const struct fg_mpi_call *call, size_t index)
{
    return fg_mpi_request_at(call->arguments[call->entry.function->request], index);
}

static WITHOUT_A_FRAME int wait_in(const struct fg_mpi_call *call, struct fg_call_slot *slot,
                                   const struct fg_call *row)
{
    fg_call_enter(slot, row, call->entry.caller);
    const int result = call_real(call);
    fg_call_leave(slot, result != 0);
    return result;
}

static WITHOUT_A_FRAME int make_call(const struct fg_mpi_call *call, struct fg_call_slot *slot,
                                     struct fg_call *row)
{
    post(slot, row, call->entry.caller);
    const int result = wait_in(call, slot, row);
    if (call->entry.function->request && result == 0)
        fg_request_keep(request_at(call, 0), row);
    else
        fg_log_finish(row->ticket, result != 0);
    return result;
}

static bool has_found(const struct fg_mpi_call *call, int result)
{
    return result == 0 && *(const int *)call->arguments[call->entry.function->flag];
}

/* "handle" stands in for the request that MPI does not give this call. No other may have it. */
static void await_without_request(struct fg_call_slot *slot, uint64_t handle,
                                  const struct fg_call *row)
{
    fg_request_keep(handle, row);
    fg_call_await(slot, handle);
}

static int poll_for_message(const struct fg_mpi_call *call, struct fg_call_slot *slot,
                            struct fg_call *row)
{
    fg_channel_number(row, false);
    if (slot) {
        row->site = fg_call_site_now(call->entry.caller);
        const uint64_t handle = fg_hash_number(fg_hash_number(row->group, row->peer), row->site);
        await_without_request(slot, handle, row);
    }
    fg_poll_begin(slot, row, call->entry.caller);
    const int result = call_real(call);
    const bool is_taken = call->entry.function->action != FG_MPI_PROBE && has_found(call, result);
    fg_poll_end(slot, is_taken);
    if (is_taken) {
        post(slot, row, call->entry.caller);
        fg_log_finish(row->ticket, false);
    }
    return result;
}

static int exchange(const struct fg_mpi_call *call, struct fg_call_slot *slot,
                    const struct fg_group *group, struct fg_call *receive)
{
    struct fg_call send = {receive->name, .kind = FG_SEND, .group = group->id,
                           .tag = (int)call->arguments[call->entry.function->send_tag]};
    set_peer(&send, group, (int)call->arguments[call->entry.function->send_peer]);
    post(slot, &send, call->entry.caller);
    if (call->entry.function->request || !slot) {
        fg_log_finish(send.ticket, false);
        return make_call(call, slot, receive);
    }
    post(slot, receive, call->entry.caller);
    fg_call_enter(slot, &(struct fg_call){send.name, .kind = FG_MESSAGE, .peer = -1},
                  call->entry.caller);
    await_without_request(slot, (uintptr_t)&slot->requests[0], &send);
    await_without_request(slot, (uintptr_t)&slot->requests[1], receive);
    const int result = call_real(call);
    fg_log_finish(send.ticket, result != 0);
    fg_log_finish(receive->ticket, result != 0);
    fg_call_leave(slot, result != 0);
    return result;
}

static int prepare(const struct fg_mpi_call *call, struct fg_call *row)
{
    const int result = call_real(call);
    /* A call that is never started again has no group. */
    row->group = row->state == FG_DONE ? 0 : row->group;
    row->state = FG_DONE;
    if (result == 0)
        fg_request_keep(request_at(call, 0), row);
    return result;
}

static size_t request_count(const struct fg_mpi_call *call)
{
    const int position = call->entry.function->request_count;
    if (!call->arguments[call->entry.function->request])
        return 0;
    return position ? (size_t)MAX(0, (int)call->arguments[position]) : 1;
}

static int restart(const struct fg_mpi_call *call, struct fg_call_slot *slot)
{
    for (size_t i = 0; i < request_count(call); i++) {
        const struct fg_call *prepared = fg_request_find(request_at(call, i));
        if (!prepared || !prepared->group || prepared->kind == FG_COLLECTIVE)
            continue;
        struct fg_call row = *prepared;
        row.state = FG_ENQUEUED;
        post(slot, &row, call->entry.caller);
        fg_request_keep(request_at(call, i), &row);
    }
    return wait_in(call, slot, &(struct fg_call){call->entry.function->name, .kind = FG_MESSAGE});
}

static int complete(const struct fg_mpi_call *call, struct fg_call_slot *slot, struct fg_call *row)
{
    const struct fg_mpi_function *function = call->entry.function;
    const size_t all = request_count(call), count = MIN(all, FG_MAX_AWAITED);
    for (size_t i = count; i < all; i++)
        fg_request_finish(request_at(call, i), false);
    uint64_t requests[count ?: 1];
    bool are_all_known = count == all;
    for (size_t i = 0; i < count; i++) {
        requests[i] = request_at(call, i);
        are_all_known &= requests[i] == fg_mpi.no_request || fg_request_find(requests[i]);
    }
    /* An unknown request may be the one that keeps the call, while the known ones have finished. */
    row->group = are_all_known ? 0 : FG_UNKNOWN_GROUP;
    (function->flag ? fg_poll_begin : fg_call_enter)(slot, row, call->entry.caller);
    for (size_t i = 0; i < count; i++)
        fg_call_await(slot, requests[i]);

    const int result = call_real(call);
    const bool are_all_over =
        function->completes_all && (!function->flag || has_found(call, result));
    bool is_any_over = false;
    for (size_t i = 0; i < count; i++) {
        const bool is_freed = request_at(call, i) != requests[i];
        if (is_freed || are_all_over)
            is_any_over |= fg_request_finish(requests[i], result != 0) || is_freed;
    }
    if (function->flag)
        fg_poll_end(slot, is_any_over);
    else
        fg_call_leave(slot, result != 0);
    return result;
}

/* A lock stays unfinished in the log for as long as it is held. */
static int use_lock(const struct fg_mpi_call *call, struct fg_call_slot *slot, struct fg_call *row)
{
    const uint64_t handle = fg_hash_number(row->group, (uint64_t)row->peer);
    if (call->entry.function->action == FG_MPI_LOCK) {
        post(slot, row, call->entry.caller);
        fg_request_keep(handle, row);
    }
    const int result = wait_in(call, slot, row);
    if (call->entry.function->action == FG_MPI_UNLOCK || result != 0)
        fg_request_finish(handle, result != 0);
    return result;
}

static WITHOUT_A_FRAME int act(const struct fg_mpi_call *call, struct fg_call_slot *slot,
                               struct fg_group *group)
{
    const struct fg_mpi_function *function = call->entry.function;
    struct fg_call row = describe(call, group);
    switch (function->action) {
    case FG_MPI_CALL:
        return function->flag ? poll_for_message(call, slot, &row) : make_call(call, slot, &row);
    case FG_MPI_PROBE:
        if (function->flag)
            return poll_for_message(call, slot, &row);
        fg_channel_number(&row, false);
        return wait_in(call, slot, &row);
    case FG_MPI_EXCHANGE:
        return exchange(call, slot, group, &row);
    case FG_MPI_PREPARE:
        return prepare(call, &row);
    case FG_MPI_RESTART:
        return restart(call, slot);
    case FG_MPI_COMPLETE:
        return slot ? complete(call, slot, &row) : call_real(call);
    case FG_MPI_DISCARD:
        if (request_count(call))
            fg_request_finish(request_at(call, 0), false);
        return call_real(call);
    case FG_MPI_NAME:
        if (group->handle && call->arguments[2])
            fg_copy(group->name, sizeof group->name, (const char *)call->arguments[2]);
        return call_real(call);
    default:
        return use_lock(call, slot, &row);
    }
}

static void register_created(const struct fg_mpi_call *call, const struct fg_group *parent,
                             const struct fg_call_slot *slot)
{
    const struct fg_mpi_function *function = call->entry.function;
    const uintptr_t handle = fg_mpi_handle_at(call->arguments[function->created], function->makes);
    struct fg_group *created = function->is_duplicate || function->makes
                                   ? fg_mpi_group_duplicated(parent, handle)
                                   : fg_mpi_group_created(parent, handle);
    if (created && slot)
        created->site = slot->call.site;
}

int fg_mpi_track(FG_MPI_PARAMETERS)
{
    const struct fg_mpi_call *call =
        &(struct fg_mpi_call){fg_mpi_entry, {0, a, b, c, d, e, f, g, h, i, j, k, l}};
    const struct fg_mpi_function *function = call->entry.function;
    const struct fg_group *freed = function->frees_group ? fg_group_of(group_handle(call)) : NULL;
    const uint64_t freed_handle = freed ? freed->handle : 0, freed_id = freed ? freed->id : 0;
    int result;
    if (fg_call_is_nested(call->entry.caller) ||
        fg_extent_contains(&fg_mpi.library, call->entry.caller.address)) {
        result = call_real(call);
    } else {
        struct fg_call_slot *slot = fg_call_slot_for(call->entry.caller);
        struct fg_group *group = group_of(call);
        result = act(call, slot, group);
        if (function->created && result == 0)
            register_created(call, group, slot);
    }
    if (freed && result == 0)
        fg_group_remove(freed_handle, freed_id);
    return result;
}
