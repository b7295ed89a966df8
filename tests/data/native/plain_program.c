/* A C program that starts libfabric and then forks. */
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const void *hints, void **providers);

static int start_helper(void)
{
    const pid_t child = fork(); /* blame */
    if (child == 0)
        _exit(0);
    if (child < 0)
        printf("fork failed: %s\n", strerror(errno));
    return child < 0 ? 3 : waitpid(child, NULL, 0) < 0;
}

int main(void)
{
    void *providers;
    fi_getinfo(1 << 16 | 5, NULL, NULL, 0, NULL, &providers);
    return start_helper();
}
