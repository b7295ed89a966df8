/* What the watchdog does at each tick: rings the bell when this rank has waited too long, answers
 * the bell and `forkguard stacks` with a dump, and ends the rank under --kill-on-stall. */
#pragma once

#include "base/system.h"

/* Before the first tick, on the job's thread. Hold the lock. */
void fg_detector_begin(void);
/* Returns the milliseconds until the next tick. */
int64_t fg_detector_tick(void);
/* The process is exiting. On the job's thread; hold the lock. */
void fg_detector_end(int status);
