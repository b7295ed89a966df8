/* Rank 1 of a C program never gets to the collective, or to the send, that the others wait for. */

#include <mpi.h>
#include <string.h>
#include <unistd.h>

static void load_batch(void)
{
    pause(); /* blame */
}

int main(int count, char **arguments)
{
    int rank, value = 0;
    MPI_Comm pair;
    MPI_Request request;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, rank / 2, -rank, &pair);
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
