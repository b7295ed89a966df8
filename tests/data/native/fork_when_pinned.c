/* Preloaded into somebody else's program, this forks once that has registered memory. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static long pinned_kib(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    long pinned = 0;
    while (fgets(line, sizeof line, status) && sscanf(line, "VmPin: %ld", &pinned) != 1) {
    }
    fclose(status);
    return pinned;
}

static void *wait_and_fork(void *unused)
{
    while (pinned_kib() == 0)
        usleep(1000);
    const pid_t child = fork();
    if (child == 0)
        _exit(0);
    waitpid(child, NULL, 0);
    puts("forked");
    fflush(stdout);
    _exit(0);
    return unused;
}

static __attribute__((constructor)) void start(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, wait_and_fork, NULL);
}
