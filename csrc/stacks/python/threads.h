/* Lists Python's thread states, newest first. The caller holds the lock. */
#pragma once

#include "base/system.h"

/* Visits the target's thread states that have frames. It only reads memory: another process's
 * functions cannot be called, and this process's interpreter may be shutting down. */
void fg_python_each_thread(void (*visit)(uintptr_t thread, pid_t id));

/* This process's thread states, through the C API, which is cheaper. 0 ends the list. */
uintptr_t fg_python_first_thread(void);
uintptr_t fg_python_next_thread(uintptr_t thread);

/* The kernel's thread id for a thread state, or 0. */
pid_t fg_python_thread_id(uintptr_t thread);
