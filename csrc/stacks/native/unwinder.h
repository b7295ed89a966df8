/* The native stack of a thread of the subject, from few of its registers. Hold the lock. */
#pragma once

#include "stacks/native/registers.h"
#include "stacks/native/stack.h"

struct fg_stack_copy {
    uintptr_t start;
    size_t size;
    char bytes[64 * 1024];
};

struct fg_trace {
    size_t depth;
    uintptr_t addresses[FG_MAX_NATIVE_FRAMES]; /* as in struct fg_native_stack */
};

/* Without a copy it reads the live stack. The trace ends at the first frame that is in doubt. */
void fg_unwind(const struct fg_registers *registers, const struct fg_stack_copy *copy,
               struct fg_trace *trace);
