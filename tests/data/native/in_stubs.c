/* Prints thread dumps of itself. Under qemu about one in a hundred falls in the linkage table. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static void *print_dumps(void *unused)
{
    static char text[96 * 1024];
    size_t (*dump_threads)(int, char *, size_t) = dlsym(RTLD_DEFAULT, "forkguard_dump_threads");
    for (int i = 0; i < 1200 && dump_threads(0, text, sizeof text); i++)
        puts(text);
    exit(0);
    return unused;
}

int main(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, print_dumps, NULL);
    while (pthread_self())
        continue;
}
