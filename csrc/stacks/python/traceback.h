/* A Python stack in the form of Python's tracebacks, which editors and log viewers link. Hold the
 * lock. */
#pragma once

#include "stacks/blame.h"

/* Printable lines that end in "\n", innermost first; if the frames cannot be read, one line says
 * why. The result is shared scratch. */
const char *fg_traceback(const struct fg_blame *blame);
