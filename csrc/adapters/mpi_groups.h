/* Gives each MPI communicator an id that all its members compute alike, without communicating. The
 * handle cannot serve as one, because it differs between ranks. */
#pragma once

#include "stalls/groups.h"

/* Call once MPI has started. Takes the lock. */
void fg_mpi_groups_begin(void);
/* Whether the loaded MPI uses the standard ABI, which has its own handles and error codes. */
bool fg_mpi_has_standard_abi(void);

/* Registers the communicator if it is new. If that fails, the id is FG_UNKNOWN_GROUP. */
struct fg_group *fg_mpi_group_of(uintptr_t communicator);
uintptr_t fg_mpi_handle_at(uintptr_t address);

/* For a communicator created by a call on "parent". A duplicate may not be usable yet. */
void fg_mpi_group_created(const struct fg_group *parent, uintptr_t created);
void fg_mpi_group_duplicated(const struct fg_group *parent, uintptr_t created);
