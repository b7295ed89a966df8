/* Looks for deadlocked children among this process's descendants. `forkguard run` and the watchdog
 * both do. Call this without the lock, from one thread. */
#pragma once

#include "output/records.h"

/* Mirrored in forkguard/cli/deadlock_monitor.py. */
#define FG_LOOK_INTERVAL_MS 2500

/* A deadlock is reported at the third look that sees it. Its record goes to the sink, as does the
 * one that withdraws it. */
void fg_deadlocks_look(fg_record_sink *sink, bool prints);

/* Whether the last look left a deadlock standing. */
bool fg_deadlocks_stand(void);
