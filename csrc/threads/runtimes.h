/* Finds the runtime that a library or a Python file belongs to: see forkguard/catalogue/runtimes/.
 * The result is NULL for one that the catalogue does not have. */
#pragma once

#include "catalogue.h"
#include "loader/objects.h"

/* The job's own Python threads. */
#define FG_RUNTIME_THREADING "threading"

const struct fg_runtime *fg_runtime_named(const char *name);
const struct fg_runtime *fg_runtime_of_thread_name(const char *name);
const struct fg_runtime *fg_runtime_of_python_file(const char *file);
/* Hold the lock. */
const struct fg_runtime *fg_runtime_of_library(const struct fg_object *library);

/* "parts" is one of a runtime's lists. */
bool fg_path_matches(const char *path, uint32_t parts);
