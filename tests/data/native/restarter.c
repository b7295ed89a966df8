/* restarter CALL [finalize]: starts MPI, then restarts itself by that exec function. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **words)
{
    if (MPI_Init(NULL, NULL) != MPI_SUCCESS)
        return puts("MPI_Init failed"), 3;
    const char *call = words[1];
    char *again[] = {words[0], "again", "two words", NULL};
    if (strcmp(call, "again") == 0) {
        printf("restarted with %s and %d\n", words[2], count);
        return MPI_Finalize();
    }
    if (count > 2)
        MPI_Finalize();
    if (strcmp(call, "execl") == 0)
        execl(words[0], again[0], again[1], again[2], NULL); /* by execl; */
    if (strcmp(call, "execlp") == 0)
        execlp(words[0], again[0], again[1], again[2], NULL); /* by execlp; */
    if (strcmp(call, "execle") == 0)
        execle(words[0], again[0], again[1], again[2], NULL, environ); /* by execle; */
    if (strcmp(call, "fexecve") == 0)
        fexecve(open(words[0], O_RDONLY), again, environ); /* by fexecve; */
    printf("%s: %m\n", call);
    return count > 2 ? 0 : MPI_Finalize();
}
