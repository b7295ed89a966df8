/* A lone rank waits for a message that it never sends. */
#include <mpi.h>
#include <stddef.h>

int main(void)
{
    int value;
    MPI_Init(NULL, NULL);
    MPI_Recv(&value, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* blame */
    return MPI_Finalize();
}
