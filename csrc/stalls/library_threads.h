/* The threads of MPI, NCCL and CUDA, and any that start while those or a framework initialise. They
 * poll even in a hung job, so their CPU time and their sleeps are no sign of work. */
#pragma once

#include "base/system.h"

/* These two take the lock. */
void fg_library_threads_before_start(void);
void fg_library_threads_after_start(void);

/* Hold the lock. */
bool fg_is_library_thread(pid_t thread);
