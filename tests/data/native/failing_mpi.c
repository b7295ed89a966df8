/* Rank 1 fails in the way that the argument names, while the others wait for it. */
#include <mpi.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

int main(int count, char **words)
{
    int rank, numbers[8] = {0};
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    const char *how = rank == 1 ? words[1] : "";
    if (strcmp(how, "segfaults") == 0)
        *(volatile int *)(size_t)numbers[0] = 1;
    if (strcmp(how, "killed") == 0)
        raise(SIGKILL);
    if (strcmp(how, "exits") == 0 || strcmp(how, "finishes") == 0)
        exit(how[0] == 'e' ? 3 : 0);
    if (strcmp(how, "aborts") == 0)
        MPI_Abort(MPI_COMM_WORLD, 4);
    if (rank == 0)
        MPI_Send(numbers, 8, MPI_INT, 1, 0, MPI_COMM_WORLD);
    if (rank == 1)
        MPI_Recv(numbers, 4, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
