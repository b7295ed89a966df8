/* Formats a stack like a Python traceback, so that editors and log viewers link its lines. */
#pragma once

#include "stacks/blame.h"

/* Printable lines that end in "\n", innermost first; if the frames cannot be read, one line says
 * why. The result is a static buffer, valid while the caller holds the lock. */
const char *fg_traceback(const struct fg_blame *blame);
