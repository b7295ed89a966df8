/* Every thread of a process, seen without stopping or disturbing it. Hold the lock.
 * Throughout, a pid of 0 is this process. */
#pragma once

#include "stacks/native/stack.h"
#include "stacks/python/stack.h"
#include "stacks/waits.h"

enum fg_detail {
    FG_BRIEF, /* the inner frames of the main thread and of the thread of interest */
    FG_FULL,
};

/* Adds its keys to an open JSON object, and leaves room to close it: what does not fit is counted
 * as omitted. False, with nothing added, if the process is gone or under 1 KiB is left. */
bool fg_thread_dump_write(pid_t pid, enum fg_detail detail, pid_t thread_of_interest,
                          struct fg_text *json);

struct fg_glance {
    struct fg_frame where;
    char source[120];
    char place[512];          /* as fg_blame_describe */
    uint64_t python_position; /* a hash of the frames and their instructions; 0 without Python */
    struct fg_wait wait;

    /* Empty unless asked for. The frames' objects are that process's: take names from here. */
    struct fg_native_stack native;
    char libraries[FG_MAX_NATIVE_FRAMES][64];
};

/* A thread of 0 is the main one. NULL if it is gone. Valid until the next call of either. */
const struct fg_glance *fg_glance_at(pid_t pid, pid_t thread, bool with_native);
