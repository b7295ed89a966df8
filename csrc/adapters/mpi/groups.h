/* Gives each MPI communicator an id that all its members compute alike, without communicating. The
 * handle cannot serve as one, because it differs between ranks. */
#pragma once

#include "stalls/calls/groups.h"

/* Call once MPI has started. Takes the lock. */
void fg_mpi_groups_begin(void);

extern struct fg_group fg_mpi_unknown_group;

/* Registers the communicator if it is new. If that fails, the id is FG_UNKNOWN_GROUP. */
struct fg_group *fg_mpi_group_of(uintptr_t communicator);

/* For a group created by a call on "parent". A duplicate may be a window or a file. One of a
 * communicator from an MPI session stays unknown: MPI forbids comparing that with the world. */
struct fg_group *fg_mpi_group_created(const struct fg_group *parent, uintptr_t created);
struct fg_group *fg_mpi_group_duplicated(const struct fg_group *parent, uintptr_t created);
