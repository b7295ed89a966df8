/* Finds out which program an exec is about to run. */
#pragma once

#include "base/system.h"
#include "base/text.h"

/* Finds the file as execvp would. Safe in the child of a vfork. */
bool fg_exec_target_find(const char *name, bool searches_path, struct fg_text *path,
                         struct stat *status);

/* The file, or NULL if the exec is going to fail. Hold the lock; valid until the next call. */
const char *fg_exec_target_resolve(const char *name, bool searches_path);

/* Whether the exec runs this program again. For Python that means the same script, module or
 * command, in any interpreter. Hold the lock. */
bool fg_exec_target_is_this_program(const char *path, char *const *arguments);
