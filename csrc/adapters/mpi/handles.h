/* The handles and constants of the loaded MPI, which differ between MPIs. */
#pragma once

#include "adapters/mpi/tracking.h"

/* All zeros until fg_mpi_handles_learn has succeeded. */
extern struct fg_mpi {
    struct fg_extent library;
    uintptr_t world, null;
    uintptr_t mask; /* Handles are ints in MPICH and its derivatives, and pointers elsewhere. */
    int no_process; /* MPI_PROC_NULL */
    uintptr_t no_request; /* MPI_REQUEST_NULL */
} fg_mpi;

bool fg_mpi_find_library(struct fg_object *library);
/* False for an unknown MPI, which a wrong handle would abort. */
bool fg_mpi_handles_learn(const struct fg_object *library);
/* Whether the loaded MPI uses the standard ABI, which has its own handles and error codes. */
bool fg_mpi_has_standard_abi(void);

/* These return 0 for a null communicator, and if the MPI is unknown. The addresses are safe to
 * read: MPI dereferences them too. */
uintptr_t fg_mpi_handle(uintptr_t argument, enum fg_mpi_handle kind);
uintptr_t fg_mpi_handle_at(uintptr_t address, enum fg_mpi_handle kind);
uintptr_t fg_mpi_request_at(uintptr_t array, size_t index);

/* "float64", or NULL for bytes, pairs and derived types: ranks may describe those differently. */
const char *fg_mpi_type_name(uintptr_t type);
