/* The job's standard error, wherever it is now. Hold the lock. */
#pragma once

#include "base/system.h"

/* Notes which file standard error is. The job may later close descriptor 2 and reuse it. */
void fg_console_remember(void);

/* The descriptor that a message would go to, or -1. */
int fg_console_find(void);

/* The message is dropped if the job has let go of its standard error. */
void fg_console_write(const char *message, size_t length);

/* For a process that is about to die: then any place that a person will look at is right. */
void fg_console_write_fatal(const char *message, size_t length);
