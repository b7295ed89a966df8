/* The one lock over the shim's tables and scratch buffers.
 *
 * Its holder has signals blocked and never calls into the job, so it cannot take part in a
 * deadlock, and only a crash handler can re-enter it. It is never held across a fork of the job. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct fg_held {
    uint64_t signal_mask;
    int caller_errno;
};

struct fg_held fg_lock(void);

/* Also gives errno back as it was. */
void fg_unlock(struct fg_held held);

/* For a handler of SIGSEGV, the one signal that can interrupt the holder. */
bool fg_lock_is_held_here(void);

/* In a new child: the thread that held the lock did not come along. */
void fg_lock_forget_holder(void);
