/* Tells whether a child waits for a lock that a lost thread held at the fork. Hold the lock. */
#pragma once

#include "stacks/waits.h"
#include "threads/inheritance.h"

/* From here on, each Python lock that is a semaphore notes the thread that took it. Idempotent. */
void fg_locks_track_holders(void);

/* These two look at a futex wait of the open target. */

/* The lost thread that holds the lock, if the lock names its holder. Else NULL. */
const struct fg_thread *fg_lock_lost_holder(const struct fg_inheritance *child,
                                            const struct fg_blocked *wait);

/* From Python 3.13 a threading.Lock names no holder. True if it is one that the parent has too. */
bool fg_lock_is_inherited(const struct fg_blocked *wait, pid_t parent);
