/* Finds the Python thread on whose behalf a native thread works. */
#pragma once

#include "stacks/native/stack.h"

/* The Python thread that is blocked inside the library which this native stack runs; failing
 * that, the main thread. Hold the lock. */
uintptr_t fg_python_thread_behind(const struct fg_native_stack *stack);
