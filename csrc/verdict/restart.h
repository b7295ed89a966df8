/* A rank joins its job once. This notices an exec after it has, and a second start of MPI or
 * Horovod in its name. Do not hold the lock. */
#pragma once

#include "base/system.h"

/* Call before each start. False if it is refused. */
bool fg_restart_may_start_mpi(const char *call);
bool fg_restart_may_start_horovod(const char *call);

/* Takes in a start that no wrapper saw: one before install(), or by Fortran. */
void fg_restart_catch_up(void);

/* Whether this process has started MPI or Horovod. */
bool fg_restart_has_joined(void);

/* False, with errno set, if the exec is refused. Safe in the child of a vfork, as is the next. */
bool fg_restart_may_exec(const char *call, const char *program, bool searches_path,
                         char *const *arguments);
void fg_restart_exec_failed(void);
