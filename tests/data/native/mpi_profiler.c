/* A profiler of the usual kind: it defines an MPI function, and calls the PMPI one. */

#include <mpi.h>
#include <stdio.h>

int MPI_Barrier(MPI_Comm comm)
{
    fputs("profiled\n", stdout);
    fflush(stdout);
    return PMPI_Barrier(comm);
}
