/* Keeps the table of threads as the job creates them. Call this without the lock. */
#pragma once

#include "base/system.h"

typedef void *fg_thread_routine(void *argument);
typedef int fg_thread_creator(uintptr_t *pthread, const void *attributes,
                              fg_thread_routine *routine, void *argument);

/* pthread_create, by way of "real". "caller" is the return address of the job's call. */
int fg_thread_create(fg_thread_creator *real, uintptr_t caller, uintptr_t *pthread,
                     const void *attributes, fg_thread_routine *routine, void *argument);
