/* Puts forkguard/_boot on the path of the job's Python, and leaves the environment as it is.
 *
 * A script can see and overwrite the variable PYTHONPATH. So only the interpreter's own call of
 * getenv gets our entries: os.environ, and every child, get the job's value. */
#pragma once

#include "loader/objects.h"

/* Call it in a constructor: only there is the object known to be relocated. Hold the lock. */
void fg_python_path_consider(const struct fg_object *object);
