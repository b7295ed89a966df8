/* Four threads allocate and fork. With an argument, the program then writes past a block. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static int children;

static void *fork_children(void *unused)
{
    for (int i = 0; i < 10; i++) {
        int status = -1;
        const pid_t child = fork();
        if (child == 0) {
            execl("/bin/true", "true", NULL);
            _exit(1);
        }
        free(malloc(100 << i));
        waitpid(child, &status, 0);
        __atomic_add_fetch(&children, status == 0, __ATOMIC_RELAXED);
    }
    return unused;
}

int main(int count, char **arguments)
{
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, fork_children, NULL);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    printf("children: %d\n", children);
    fflush(stdout);
    if (count > 1) {
        volatile char *block = malloc(1);
        block[count] = arguments[1][0];
    }
    return 0;
}
