/* The process whose stacks this thread is dumping. While a target is open, fg_peek and all that is
 * built on it (objects, symbols, Python frames) read that process, on this thread only. */
#pragma once

#include "loader/objects.h"

struct fg_target {
    pid_t pid; /* 0 for this process; else a live thread, since the main one may have exited */

    /* The rest is filled in for another process only. */
    uintptr_t segments, segment_count, entry; /* of its program */
    uintptr_t first_object, program_dynamic;
    struct fg_object shim; /* zeroed if it has none */
};

/* Hold the lock until it is closed. Returns NULL, or the reason why it cannot be read. */
const char *fg_target_open(pid_t pid);
void fg_target_close(void);

/* NULL unless this thread has a target open. */
const struct fg_target *fg_target(void);
/* The same, but also NULL if it is this process. */
const struct fg_target *fg_other_process(void);
