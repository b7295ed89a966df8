/* The MPI adapter for --stall-after: wraps every MPI call that can wait for another rank. It uses
 * no MPI header, so one binary works with every MPI. */
#pragma once

#include "loader/objects.h"

/* See struct fg_adapter. */
void fg_mpi_calls_consider(const struct fg_object *object, const struct fg_object *before_new);
