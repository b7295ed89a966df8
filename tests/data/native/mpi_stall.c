/* Rank 1 of a C program never gets to the collective, or to the send, that the others wait for. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

static void load_batch(void)
{
    pause(); /* blame */
}

/* As in jobs/stall_limit.py: on a loaded machine, set-up can take longer than the limit. */
static void set_limit(int64_t ms)
{
    void (*watch)(int, int64_t, int) = dlsym(RTLD_DEFAULT, "forkguard_watch");
    watch(1, ms, 1);
}

int main(int count, char **arguments)
{
    int rank, value = 0;
    MPI_Comm pair;
    MPI_Request request;
    set_limit(3600000);
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, rank / 2, -rank, &pair);
    set_limit(1000);
    if (rank == 1)
        load_batch();
    if (strcmp(arguments[1], "pairs") == 0) {
        MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, pair); /* in pairs */
        pause();
    }
    MPI_Irecv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE); /* for a message */
    return MPI_Finalize();
}
