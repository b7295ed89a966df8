/* Pairs the subject's Python threads with the kernel's, by reading memory alone: no function of
 * another process can be called, and ours may be shutting down. Hold the lock. */
#pragma once

#include "base/system.h"

/* Visits each thread state that has frames, newest first. */
void fg_python_each_thread(void (*visit)(uintptr_t thread, pid_t id, void *context), void *context);

/* The kernel's id for a thread state, or 0. */
pid_t fg_python_thread_id(uintptr_t thread);
