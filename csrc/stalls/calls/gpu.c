#include "stalls/calls/gpu.h"

struct fg_gpu_calls fg_gpu_calls;

static uint32_t hash_of(const struct fg_call *call, uint64_t first, uint64_t second)
{
    const uint64_t place = fg_hash_number(fg_hash_number(call->group, call->number), first);
    return (uint32_t)(fg_hash_number(place, second) >> 16);
}

/* A receive cancels its send, and a group's first rank cancels the collectives of the others. */
static uint32_t share_of(const struct fg_call *call, const struct fg_group *group)
{
    if (call->kind == FG_SEND)
        return hash_of(call, group->rank, call->peer);
    if (call->kind == FG_RECEIVE)
        return -hash_of(call, call->peer, group->rank);
    const uint64_t words = fg_hash_string(fg_hash_string(call->peer, call->name), call->type ?: "");
    return hash_of(call, words, call->count) * (uint32_t)(group->rank ? 1 : 1 - group->size);
}

void fg_gpu_calls_add(const struct fg_call *call, const struct fg_group *group)
{
    __atomic_add_fetch(&fg_gpu_calls.count, 1, __ATOMIC_RELAXED);
    __atomic_add_fetch(&fg_gpu_calls.balance, share_of(call, group), __ATOMIC_RELAXED);
}
