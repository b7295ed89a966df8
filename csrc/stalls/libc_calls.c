#include "stalls/libc_calls.h"

#include <errno.h>
#include <sys/syscall.h>

#include "loader/divert.h"
#include "loader/real.h"
#include "stalls/watchdog.h"

enum {
    UNSHARE,
    SETNS,
    SYSCALL,
    PTHREAD_EXIT,
    ROW_COUNT
};
static struct fg_diversion rows[ROW_COUNT];

/* The kernel lets only a single-threaded process enter a user, mount or time namespace. */
static __attribute__((noinline)) long enter_namespace(long (*call)(long, ...), long a, long b,
                                                      long c)
{
    long result = call(a, b, c);
    if ((int)result != 0 && (errno == EINVAL || errno == EUSERS) && fg_watchdog_pause()) {
        result = call(a, b, c);
        fg_watchdog_resume();
    }
    return result;
}

static int wrap_unshare(int flags)
{
    return (int)enter_namespace(rows[UNSHARE].real, flags, 0, 0);
}

static int wrap_setns(int fd, int kind)
{
    return (int)enter_namespace(rows[SETNS].real, fd, kind, 0);
}

static long wrap_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    long (*real)(long, ...) = rows[SYSCALL].real;
    if (number == SYS_unshare || number == SYS_setns)
        return enter_namespace(real, number, a, b);
    return real(number, a, b, c, d, e, f);
}

static void wrap_pthread_exit(void *result)
{
    if (fg_tid() == fg_pid())
        fg_watchdog_on_main_thread_exit();
    ((void (*)(void *))rows[PTHREAD_EXIT].real)(result);
}

void fg_libc_calls_divert(void)
{
    if (rows[UNSHARE].name)
        return;
    rows[UNSHARE] = (struct fg_diversion){.name = "unshare", .wrapper = wrap_unshare};
    rows[SETNS] = (struct fg_diversion){.name = "setns", .wrapper = wrap_setns};
    rows[SYSCALL] = (struct fg_diversion){.name = "syscall", .wrapper = wrap_syscall};
    rows[PTHREAD_EXIT] =
        (struct fg_diversion){.name = "pthread_exit", .wrapper = wrap_pthread_exit};
    for (struct fg_object object = {0}; fg_object_next(&object, true);) {
        if (fg_is_part_of_libc((const char *)object.name))
            fg_divert(&object, &(struct fg_object){0}, rows, ROW_COUNT);
    }
}
