/* Gives each MPI communicator an id that its members agree on without a message. Its handle will
 * not do: that differs from rank to rank. */
#pragma once

#include "groups.h"

/* Call once MPI has started. Takes the lock. */
void fg_mpi_groups_begin(void);
struct fg_group *fg_mpi_group_of(uintptr_t handle);
/* These two take the address of a handle. */
void fg_mpi_group_made(const struct fg_group *parent, uintptr_t address);
void fg_mpi_group_freed(uintptr_t address);
