/* Hooks MPI_Init and MPI_Init_thread, in every guarded process. */
#pragma once

#include "verdict/restart.h"

extern const struct fg_rendezvous fg_mpi_rendezvous;

/* Whether a thread is inside MPI_Init. */
bool fg_mpi_is_starting(void);
