/* The watchdog's work at each tick. It announces a stall when this rank has waited too long, dumps
 * the stacks for a stall or for `forkguard stacks`, and exits under --kill-on-stall. Hold the lock.
 */
#pragma once

#include "stalls/rules.h"

/* These two run on a thread of the job, before the first tick and at exit. */
void fg_detector_begin(struct fg_detector *detector);
void fg_detector_end(struct fg_detector *detector, int status);

void fg_detector_tick(struct fg_detector *detector);
/* The process has had SIGTERM. Returns whether it should stay for a moment: some launchers kill
 * all ranks when the first one ends, which would cut off their dumps and the report. */
bool fg_detector_stop(struct fg_detector *detector);

/* How many blocks of expect_wait() are open. Needs no lock. */
extern int fg_expected_waits;
