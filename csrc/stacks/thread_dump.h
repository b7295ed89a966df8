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
    char place[512];               /* from fg_blame_describe */
    struct fg_native_stack native; /* empty unless with_native */
};

/* A thread of this process that is inside a wrapper or a signal handler of ours. While this is set,
 * its native stack starts at the caller: that part holds still, and is the job's own. */
extern struct fg_known_caller {
    pid_t thread;
    uintptr_t return_address, stack_pointer;
} fg_known_caller;

/* These two are for threads of this process, and cost far less than a snapshot. */
uint64_t fg_thread_python_position(pid_t thread);
bool fg_thread_runs_users_code(pid_t thread);

/* Thread 0 is the main one. NULL if it is gone. Valid until the next dump or snapshot. */
const struct fg_thread_snapshot *fg_thread_snapshot_take(pid_t pid, pid_t thread, bool with_native);
