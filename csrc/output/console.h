/* The job's standard error, wherever it is now. Hold the lock. */
#pragma once

#include "system.h"

/* Notes which file standard error is. The job may later close descriptor 2 and reuse it. */
void fg_console_remember(void);

void fg_console_write(const char *message, size_t length);
