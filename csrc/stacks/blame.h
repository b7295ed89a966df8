/* Which line the user should look at for what this thread is doing now. Hold the lock. */
#pragma once

#include "stacks/native/stack.h"
#include "stacks/python/stack.h"

struct fg_blame {
    uintptr_t python_thread; /* whose frames are blamed, or 0 */
    bool is_borrowed;        /* They are another thread's: this one runs no Python. */
    bool has_native_stack;
    struct fg_frame where;
    struct fg_native_stack native;
};

/* The result is shared scratch, valid until the lock is released. */
struct fg_blame *fg_blame_now(void);

/* The user's innermost frame; failing that, the innermost of an installed program. */
void fg_blame_find_where(uintptr_t thread, struct fg_frame *where);

/* Unwinding costs more than the rest together, so it waits until somebody asks. */
struct fg_native_stack *fg_blame_native_stack(struct fg_blame *blame);

struct fg_route {
    bool via_data_loader, via_workers, via_subprocess;
    char text[256]; /* "torch DataLoader > multiprocessing > os.fork" */
};

/* The way from the blamed line to the call. The native stack must be named. The caller may know
 * of a subprocess that the frames cannot show. */
void fg_blame_route(const struct fg_blame *blame, const char *call, bool is_subprocess,
                    struct fg_route *route);

/* "train.py:31 in main", or else the native place. The native stack must be named. */
void fg_blame_describe(const struct fg_blame *blame, struct fg_text *text);
