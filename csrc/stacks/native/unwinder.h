/* Unwinds any thread of the target, even from only two registers. The caller holds the lock. */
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

/* Reads the live stack if copy is NULL. Stops at the first frame that cannot be verified. */
void fg_unwind(const struct fg_registers *registers, const struct fg_stack_copy *copy,
               struct fg_trace *trace);
