/* The MPI recorder: stands in for every MPI call that can wait for another rank. It is put in
 * place only under --stall-after, and needs no MPI header: one binary serves every MPI. */
#pragma once

#include "loader/objects.h"

/* For each new object; its callers come after "before_new". Hold the lock. */
void fg_mpi_calls_consider(const struct fg_object *object, const struct fg_object *before_new);
