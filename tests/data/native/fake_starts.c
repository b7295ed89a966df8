/* A fake of Horovod 0.22, whose horovod_init returns nothing, and of any MPI. */
#include <stdio.h>

/* The real one is void. The 0 represents whatever is left in the register. */
int horovod_init(const int *ranks, int count)
{
    (void)ranks, (void)count;
    puts("started");
    return fflush(stdout), 0;
}

int MPI_Init(int *count, char ***words)
{
    (void)count, (void)words;
    return 0;
}

int PMPI_Comm_size(void)
{
    return 0;
}
