/* Keeps a pool of workers from printing one message many times. Each function returns true only the
 * first time that it gets a key. Hold the lock. */
#pragma once

#include "base/system.h"

/* Counts this process, and what its ancestors had seen before they forked it. */
bool fg_dedup_is_new(uint64_t key);

/* Counts all processes that are related by forks, also siblings, through shared memory. */
bool fg_dedup_is_new_in_tree(uint64_t key);
/* For records that every child may write: true until those processes have asked 256 times. */
bool fg_dedup_has_room_in_tree(void);
/* Call before each fork, so that the child shares that memory. */
void fg_dedup_share(void);
