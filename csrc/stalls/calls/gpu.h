/* A summary of the calls that this process has enqueued on a GPU. From those of all ranks, the
 * watchdog can tell without Python whether a rank waits for a call that another has not made. */
#pragma once

#include "stalls/calls/groups.h"
#include "stalls/calls/log.h"

extern struct fg_gpu_calls {
    int64_t count;
    uint32_t balance; /* The sum over all ranks is 0 if every call has its counterparts. */
    int starting_groups;
    bool has_groups;
} fg_gpu_calls;

void fg_gpu_calls_add(const struct fg_call *call, const struct fg_group *group);
