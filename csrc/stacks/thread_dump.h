/* Reads the state and stacks of a process's threads without stopping them. The caller holds the
 * lock. A pid of 0 means this process. */
#pragma once

#include "stacks/native/stack.h"
#include "stacks/python/stack.h"
#include "stacks/waits.h"

enum fg_detail {
    FG_BRIEF, /* the inner frames of the main thread and of the thread of interest */
    FG_FULL,
};

/* Adds keys to an open JSON object and leaves room to close it; threads that do not fit are
 * counted as omitted. Returns false, and adds nothing, if the process is gone or under 1 KiB is
 * free. */
bool fg_thread_dump_write(pid_t pid, enum fg_detail detail, pid_t thread_of_interest,
                          struct fg_text *json);

struct fg_thread_snapshot {
    struct fg_frame where;
    char source[120];
    char place[512];          /* from fg_blame_describe */
    uint64_t python_position; /* a hash of the frames and their instructions; 0 without Python */
    struct fg_wait wait;
    struct fg_native_stack native; /* empty unless with_native */
};

/* Thread 0 is the main one. NULL if it is gone. Valid until the next dump or snapshot. */
const struct fg_thread_snapshot *fg_thread_snapshot_take(pid_t pid, pid_t thread, bool with_native);
