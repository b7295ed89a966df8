/* The watchdog's work at each tick. It announces a stall when this rank has waited too long, dumps
 * the stacks for a stall or for `forkguard stacks`, and exits under --kill-on-stall. */
#pragma once

#include "stalls/rules.h"

/* These two run on a thread of the job, before the first tick and at exit. Hold the lock. */
void fg_detector_begin(struct fg_detector *detector);
void fg_detector_end(struct fg_detector *detector, int status);

/* Returns the milliseconds until the next tick. */
int64_t fg_detector_tick(struct fg_detector *detector);
