/* Starts the short-lived process that prints one merged report, where no `forkguard run` waits
 * outside the launcher. It is no fork, and the job's own wait calls do not see it. For the
 * watchdog's thread; hold the lock. */
#pragma once

#include <stdbool.h>

enum fg_reporter_state {
    FG_REPORTER_IDLE,
    FG_REPORTER_RUNS,
    FG_REPORTER_DONE, /* These two are returned once. */
    FG_REPORTER_FAILED
};

/* Whether there is a Python to run it with, and it has not failed. */
bool fg_reporter_is_available(void);
/* "occasion" is a word that forkguard/cli/live_report.py knows. False if it did not start. */
bool fg_reporter_start(const char *occasion);
enum fg_reporter_state fg_reporter_poll(void);
