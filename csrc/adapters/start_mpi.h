/* The calls that start MPI and Horovod, which are followed in every guarded process. */
#pragma once

#include "loader/objects.h"

/* For each new object; its callers come after "before_new". Hold the lock. */
void fg_starts_consider(const struct fg_object *object, const struct fg_object *before_new);

/* Whether this process has ever loaded MPI or Horovod. */
bool fg_starts_are_possible(void);
