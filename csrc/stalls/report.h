/* The watchdog's output. It goes to the records, and also to standard error if no `forkguard run`
 * is sure to show it: there as a few lines for the user, then `data` lines for `forkguard explain`.
 * Hold the lock. */
#pragma once

#include "stalls/dump.h"

void fg_report_start(void);
void fg_report_exit(int status);
void fg_report_event(int64_t stall, enum fg_outcome outcome, int64_t waited_ms);
void fg_report_dump(const struct fg_dump *dump);
/* Withdraws an unprompted dump, so that a later stall is not blamed on its line. */
void fg_report_resumed(void);
