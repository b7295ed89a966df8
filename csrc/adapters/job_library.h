/* Notices MPI and the training frameworks by their file names. A process that loads one is a rank's
 * own program, and not a script or a tool around it. */
#pragma once

#include <stdbool.h>

/* Call for each new object. True if it is a training framework. Hold the lock. */
bool fg_job_library_note_loaded(const char *path);

/* Safe in the child of a vfork. */
bool fg_has_job_library(void);
