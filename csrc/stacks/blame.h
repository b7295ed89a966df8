/* Finds the line of the job's code that this thread is running. The caller holds the lock. */
#pragma once

#include "stacks/native/stack.h"
#include "stacks/python/stack.h"

struct fg_blame {
    uintptr_t python_thread; /* the thread state whose frames are shown, or 0 */
    bool is_borrowed;        /* This thread runs no Python, so the frames are another thread's. */
    bool has_native_stack;
    struct fg_frame where;
    struct fg_native_stack native;
};

/* The result is static, and valid until the lock is released. */
struct fg_blame *fg_blame_now(void);

/* Finds the innermost frame of the user's code, or else of a package that is not a framework. */
void fg_blame_find_where(uintptr_t thread, struct fg_frame *where);

/* Captures the native stack on first use: unwinding costs more than all the rest. */
struct fg_native_stack *fg_blame_native_stack(struct fg_blame *blame);

struct fg_route {
    bool via_data_loader, via_workers, via_process_pool, via_subprocess;
    char text[256]; /* "torch DataLoader > multiprocessing > os.fork" */
};

/* The libraries between the user's line and the call. The native stack must have its symbols.
 * is_subprocess marks a subprocess call even if the Python frames cannot be read. */
void fg_blame_route(const struct fg_blame *blame, const char *call, bool is_subprocess,
                    struct fg_route *route);

/* "train.py:31 in main", or else "library+0xoffset". The native stack must have its symbols. */
void fg_blame_describe(const struct fg_blame *blame, struct fg_text *text);
