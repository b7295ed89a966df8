/* Reads torch's flight recorder, which alone has the calls that its C++ code makes, and knows which
 * have finished on the GPU. It can block, throw and use CUDA's descriptors, so an expendable thread
 * reads it, never the watchdog. */
#pragma once

#include "base/system.h"

/* For struct fg_group. */
uint64_t fg_torch_recorder_key(const char *backend, const char *group_name);

/* Starts or ends that thread. Call it on a thread of the job's, without the lock. Idempotent. */
void fg_torch_recorder_follow(bool has_groups);
