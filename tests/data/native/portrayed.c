/* Functions for a thread dump to find a thread in, and system calls that count interruptions. */
#define _GNU_SOURCE
#include <alloca.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define KEPT_AS_WRITTEN __attribute__((noipa))

volatile long rounds, interruptions;

KEPT_AS_WRITTEN void spin(void)
{
    for (;;)
        rounds++;
}

KEPT_AS_WRITTEN int leave_return_addresses(int depth, int (*next)(int, void *))
{
    return depth ? next(depth - 1, next) + 1 : 0;
}

/* Its frame can be unwound only by the frame pointer, and is full of stale return addresses. */
KEPT_AS_WRITTEN void with_alloca(size_t size)
{
    char *stale = alloca(size);
    pause();
    __asm__ volatile("" : : "r"(stale) : "memory");
}

KEPT_AS_WRITTEN void over_litter(void)
{
    leave_return_addresses(200, (void *)leave_return_addresses);
    with_alloca(1024);
    rounds++;
}

KEPT_AS_WRITTEN void stuck_handler(int number)
{
    pause();
    rounds += number;
}

KEPT_AS_WRITTEN void in_handler(void)
{
    signal(SIGUSR1, stuck_handler);
    raise(SIGUSR1);
    rounds++;
}

void call_and_compute(void)
{
    const int zeros = open("/dev/zero", O_RDONLY);
    static __thread char block[1 << 16];
    const struct timespec moment = {.tv_nsec = 1000};
    for (;;) {
        for (volatile int i = 0; i < 500000; i++)
            continue;
        interruptions += nanosleep(&moment, NULL) != 0;
        interruptions += poll(NULL, 0, rounds++ % 16 == 0) != 0;
        interruptions += read(zeros, block, sizeof block) != sizeof block; /* cut by a signal */
    }
}

typedef size_t (*dump_function)(int pid, char *into, size_t size);
static char dump_text[96 * 1024];

static void *print_once_spinning(void *dump)
{
    while (!strstr(dump_text, "\"symbol\":\"spin\""))
        ((dump_function)dump)(0, dump_text, sizeof dump_text);
    _exit(write(1, dump_text, strlen(dump_text)) < 0);
}

static void *keep_dumping(void *dump)
{
    for (; ((dump_function)dump)(0, dump_text, sizeof dump_text); rounds++)
        usleep(500);
    _exit(1);
}

void report_spin(dump_function dump)
{
    pthread_t thread;
    pthread_create(&thread, NULL, print_once_spinning, dump);
}

void dump_forever(dump_function dump)
{
    pthread_t thread;
    pthread_create(&thread, NULL, keep_dumping, dump);
}

static void *stay(void *unused)
{
    over_litter();
    return unused;
}

int main(int count, char **words)
{
    pthread_t thread;
    pthread_create(&thread, NULL, stay, NULL);
    if (count > 1 && strcmp(words[1], "leave") == 0)
        pthread_exit(NULL);
    return pthread_join(thread, NULL);
}
