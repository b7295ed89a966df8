/* Hooks MPI_Init and MPI_Init_thread, in every guarded process. */
#pragma once

#include "loader/objects.h"
#include "verdict/restart.h"

extern const struct fg_rendezvous fg_mpi_rendezvous;

void fg_mpi_start_attach(const struct fg_object *object, const struct fg_object *before_new);
void fg_mpi_start_catch_up(void);
bool fg_mpi_is_running(void);

/* Whether a thread is inside MPI_Init. */
bool fg_mpi_is_starting(void);
