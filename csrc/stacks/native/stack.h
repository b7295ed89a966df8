/* Captures the calling thread's native stack. The caller holds the lock. */
#pragma once

#include "base/json.h"
#include "loader/objects.h"

#define FG_MAX_NATIVE_FRAMES 48

struct fg_native_frame {
    uintptr_t address; /* inside the call instruction */
    struct fg_object object;
};

struct fg_native_stack {
    size_t depth;
    bool is_in_signal_handler;                           /* set by fg_native_capture only */
    struct fg_native_frame frames[FG_MAX_NATIVE_FRAMES]; /* innermost first, without the shim's */
    char symbols[FG_MAX_NATIVE_FRAMES][FG_NAME_SIZE];
};

void fg_native_capture(struct fg_native_stack *stack);

/* Makes a stack of the target's addresses, up to the first that is in no object. */
void fg_native_resolve(const uintptr_t *addresses, size_t count, struct fg_native_stack *stack);

/* Fills in the symbols, from the objects' files. */
void fg_native_name(struct fg_native_stack *stack);

/* Whether it is a C or C++ runtime library, or one that only wraps their threads and locks. */
bool fg_is_language_library(const struct fg_object *object);
/* The index of the innermost frame outside those, or -1. */
int fg_native_first_own_frame(const struct fg_native_stack *stack);

void fg_native_write(const struct fg_native_stack *stack, struct fg_text *json);
