/* The watchdog's output. It goes to the records, and also to standard error if no process is
 * sure to print a merged report: there as a few lines for the user, then `data` lines for
 * `forkguard explain`. Hold the lock. */
#pragma once

#include "stalls/dump.h"

void fg_report_start(void);
void fg_report_exit(int status);
void fg_report_calls(void);
void fg_report_event(const struct fg_detector *detector, int64_t stall, enum fg_outcome outcome,
                     int64_t waited_ms);
void fg_report_dump(const struct fg_dump *dump);
/* Whether this rank has to print its part of the announced stall. */
bool fg_report_must_print(const struct fg_detector *detector);
void fg_report_print(const struct fg_dump *dump);
/* Withdraws a dump for idleness. */
void fg_report_progress(void);
/* Withdraws an unprompted dump, so that a later stall is not blamed on its line. */
void fg_report_resumed(void);
