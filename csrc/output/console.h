/* Finds and writes to the job's standard error, even after a redirection. Hold the lock. */
#pragma once

#include "base/system.h"

/* Notes which file standard error is. The job may later close descriptor 2 and reuse it. */
void fg_console_remember(void);

/* The descriptor that a message would go to, or -1. */
int fg_console_find(void);

/* The message is dropped if the job has closed its standard error and kept no copy. */
void fg_console_write(const char *message, size_t length);

/* For a process that is about to die. Falls back on any other output that the user will see. */
void fg_console_write_fatal(const char *message, size_t length);
