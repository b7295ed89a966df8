/* A C program that uses NCCL with neither MPI nor torch. Usage: nccl_stall WAY */

#include "short_limit.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FLOAT 7

struct unique_id {
    char bytes[128];
};

int cudaMalloc(void **memory, size_t size);
int cudaDeviceSynchronize(void);
int ncclCommInitRank(void **comm, int size, struct unique_id id, int rank);
int ncclAllReduce(const void *in, void *out, size_t count, int type, int op, void *comm,
                  void *stream);

int main(int count, char **arguments)
{
    const char *way = arguments[count - 1];
    const int rank = atoi(getenv("OMPI_COMM_WORLD_RANK"));
    void *comm, *values;
    lift_limit();
    cudaMalloc(&values, 4096);
    ncclCommInitRank(&comm, atoi(getenv("OMPI_COMM_WORLD_SIZE")), (struct unique_id){"id"}, rank);
    apply_limit();
    if (rank == 1 && !strcmp(way, "missing"))
        pause(); /* missing differs */
    const size_t elements = rank == 1 && !strcmp(way, "size") ? 8 : 16;
    ncclAllReduce(values, values, elements, FLOAT, 0, comm, NULL); /* size differs */
    return cudaDeviceSynchronize();
}
