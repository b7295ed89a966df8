/* A fake of the libfabric releases that arm their handler only on a real EFA device. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

uint32_t fi_version(void)
{
    return MAJOR << 16 | MINOR;
}

static void abort_the_job(void)
{
    fputs("fake libfabric: Your job will now abort.\n", stderr);
    abort();
}

static void empty_the_cache(void)
{
    dprintf(1, "harmless handler ran\n");
}

static void wait_for_ever(void)
{
    while (getenv("HANDLER_HANGS"))
        sleep(1);
}

int fi_getinfo(void)
{
    return pthread_atfork(abort_the_job, NULL, NULL);
}

int arm_harmless_handler(void)
{
    return pthread_atfork(empty_the_cache, NULL, NULL);
}

int arm_hanging_handler(void)
{
    return pthread_atfork(wait_for_ever, NULL, NULL);
}
