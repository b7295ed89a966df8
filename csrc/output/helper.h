/* Starts forkguard/_boot/live_report.py, for work that needs Python where no `forkguard run` waits
 * outside the launcher. It is no fork, and the job's own wait calls do not see it. Hold the lock.
 */
#pragma once

#include "base/system.h"

struct fg_helper {
    pid_t keeper; /* its parent, a child of ours; 0 if there is none */
    pid_t owner;
    struct fg_helper_memory *memory;
};

enum fg_helper_state {
    FG_HELPER_IDLE,
    FG_HELPER_RUNS,
    FG_HELPER_DONE, /* These two are returned once. */
    FG_HELPER_FAILED
};

/* Whether there is a Python to run it with. */
bool fg_helper_is_available(void);
/* "occasion" is a word that forkguard/cli/live_report.py knows. A detached helper outlives the
 * job's process group and needs no polling. False if it did not start. */
bool fg_helper_start(struct fg_helper *helper, const char *occasion, bool is_detached);
enum fg_helper_state fg_helper_poll(struct fg_helper *helper);
