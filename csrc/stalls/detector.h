/* What the watchdog does at each tick: rings the bell when this rank has waited too long, answers
 * the bell and `forkguard stacks` with a dump, and ends the rank under --kill-on-stall. */
#pragma once

#include "system.h"

/* Before the first tick, on the job's thread. Hold the lock. */
void fg_vigil_begin(void);
/* Returns the milliseconds until the next tick. */
int64_t fg_vigil_tick(void);
/* The process is exiting. On the job's thread; hold the lock. */
void fg_vigil_end(int status);
