#include "verdict/probe.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define STACK_SIZE (256 * 1024)

/* The handler may wait for a lock whose holder did not come along. */
#define PATIENCE_SECONDS 1

enum {
    RETURNED = 70,
    ABORTED,
    FAILED
};

static void leave(int signal_number)
{
    syscall(SYS_exit_group, signal_number == SIGABRT ? ABORTED : FAILED);
}

static int run_alone(void *handler)
{
    static const int endings[] = {SIGABRT, SIGALRM, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    const struct sigaction on_ending = {.sa_handler = leave};
    uint64_t unblocked = 0;
    for (size_t i = 0; i < FG_COUNT(endings); i++) {
        sigaction(endings[i], &on_ending, NULL);
        unblocked |= UINT64_C(1) << (endings[i] - 1);
    }
    const struct itimerval limit = {.it_value.tv_sec = PATIENCE_SECONDS};
    syscall(SYS_setitimer, ITIMER_REAL, &limit, NULL);
    syscall(SYS_rt_sigprocmask, SIG_UNBLOCK, &unblocked, NULL, sizeof unblocked);
    syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0);

    /* Without descriptors the handler can neither print nor touch the parent's devices. */
    fg_close_range(0, INT32_MAX);

    ((fg_handler)handler)();
    return RETURNED;
}

enum fg_outlook fg_probe(fg_handler handler)
{
    char *stack = fg_map(STACK_SIZE);
    if (!stack)
        return FG_OUTLOOK_UNKNOWN;

    /* libc's clone, not the bare system call: up to glibc 2.24 abort() signals a cached pid, and
     * only the wrapper resets it. With no exit signal, the job's own wait calls miss the child. */
    const pid_t child = clone(run_alone, stack + STACK_SIZE, 0, (void *)handler);
    int status = 0;
    while (child > 0 && syscall(SYS_wait4, child, &status, __WCLONE, NULL) < 0 && errno == EINTR) {
    }
    syscall(SYS_munmap, stack, STACK_SIZE);

    const int code = WIFEXITED(status) ? WEXITSTATUS(status) : FAILED;
    return code == ABORTED    ? FG_OUTLOOK_ABORTS
           : code == RETURNED ? FG_OUTLOOK_RETURNS
                              : FG_OUTLOOK_UNKNOWN;
}
