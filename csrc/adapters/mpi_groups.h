/* Gives each MPI communicator an id that its members agree on without a message. Its handle will
 * not do: that differs from rank to rank. */
#pragma once

#include "stalls/groups.h"

/* Call once MPI has started. Takes the lock. */
void fg_mpi_groups_begin(void);
/* Whether the loaded MPI is a build for the standard ABI, which has handles and errors of its own.
 */
bool fg_mpi_has_standard_abi(void);

/* Learns the communicator if it is new. Never NULL: failing that, its id is FG_UNKNOWN_GROUP. */
struct fg_group *fg_mpi_group_of(uintptr_t communicator);
uintptr_t fg_mpi_handle_at(uintptr_t address);

/* A collective call on the parent has made this one. A duplicate may not be usable yet. */
void fg_mpi_group_made(const struct fg_group *parent, uintptr_t made);
void fg_mpi_group_duplicated(const struct fg_group *parent, uintptr_t made);
