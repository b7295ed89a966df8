/* The process that this thread is looking at. While one is open, fg_peek and all that is built on
 * it (objects, symbols, Python frames) read that process. Other threads are not affected. */
#pragma once

#include "stacks/python/interpreter.h"

struct fg_target {
    pid_t pid;  /* 0 for this process; else a live thread, since the main one may have ended */
    int memory; /* -1 for this process */

    /* The rest is filled in for another process only. */
    uintptr_t segments, segment_count, entry; /* of its program */
    uintptr_t first_object, program_dynamic, shim_dynamic;
    struct fg_object shim;   /* zeroed if it has none */
    struct fg_python python; /* Its functions are not ours to call. */
    char start_directory[FG_PATH_SIZE], package_directory[FG_PATH_SIZE];
};

/* Hold the lock until it is closed. Returns NULL, or a phrase that says what stays hidden. */
const char *fg_target_open(pid_t pid);
void fg_target_close(void);

/* NULL unless this thread has one open. */
const struct fg_target *fg_target(void);
/* The same, but also NULL if it is this process. */
const struct fg_target *fg_other_process(void);
