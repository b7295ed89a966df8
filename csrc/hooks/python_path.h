/* Puts forkguard/_boot on the path of the job's Python without changing the environment.
 *
 * A script could see or overwrite PYTHONPATH. So only the interpreter's own call of getenv gets
 * the extra entries; os.environ and child processes get the job's value. */
#pragma once

#include "loader/objects.h"

/* Call it with the lock held, from a constructor: only there is the object sure to be relocated. */
void fg_python_path_attach(const struct fg_object *object);
