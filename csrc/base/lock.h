/* The one lock over the shim's tables and scratch buffers.
 *
 * The holder has signals blocked and never calls into the job. So it cannot be part of a deadlock,
 * and only a crash handler can re-enter it. The lock is never held while the job forks. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct fg_held {
    uint64_t signal_mask;
    int caller_errno;
    pid_t pid;
};

struct fg_held fg_lock(void);

/* Also restores errno. */
void fg_unlock(const struct fg_held *held);

/* On the declaration of a struct fg_held, this unlocks at the end of the block. */
#define FG_SCOPED __attribute__((cleanup(fg_unlock)))

/* Whether the calling thread holds it. A SIGSEGV handler must ask: it can interrupt the holder. */
bool fg_lock_is_held_here(void);

/* Call in a new child, where the thread that held the lock does not exist. */
void fg_lock_forget_holder(void);
