/* Spends much of its time in the linkage table, and prints portraits of itself. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static void *print_portraits(void *unused)
{
    static char text[96 * 1024];
    size_t (*portray)(int, char *, size_t) = dlsym(RTLD_DEFAULT, "forkguard_portrait");
    for (int i = 0; i < 60 && portray(0, text, sizeof text); i++)
        puts(text);
    exit(0);
    return unused;
}

int main(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, print_portraits, NULL);
    while (pthread_self())
        continue;
}
