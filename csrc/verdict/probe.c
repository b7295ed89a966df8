#include "verdict/probe.h"

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "loader/real.h"

#define STACK_SIZE (256 * 1024)

/* The handler can deadlock on a lock held by a thread that does not exist in the child. */
#define TIMEOUT_SECONDS 1

enum {
    RETURNED = 70,
    ABORTED,
    FAILED
};

static void exit_with_result(int signal_number)
{
    syscall(SYS_exit_group, signal_number == SIGABRT ? ABORTED : FAILED);
}

static int run_handler(void *handler)
{
    static const int fatal_signals[] = {SIGABRT, SIGALRM, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    const struct sigaction on_signal = {.sa_handler = exit_with_result};
    uint64_t unblocked = 0;
    for (size_t i = 0; i < FG_COUNT(fatal_signals); i++) {
        fg_real_sigaction(fatal_signals[i], &on_signal, NULL);
        unblocked |= FG_SIGNAL_BIT(fatal_signals[i]);
    }
    const struct itimerval limit = {.it_value.tv_sec = TIMEOUT_SECONDS};
    syscall(SYS_setitimer, ITIMER_REAL, &limit, NULL);
    syscall(SYS_rt_sigprocmask, SIG_UNBLOCK, &unblocked, NULL, sizeof unblocked);
    syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0);

    /* Without descriptors the handler can neither print nor touch the parent's devices. */
    fg_close_range(0, INT32_MAX);

    ((fg_handler)handler)();
    return RETURNED;
}

enum fg_prediction fg_probe(fg_handler handler)
{
    char *stack = fg_map(STACK_SIZE);
    if (!stack)
        return FG_HANDLER_UNKNOWN;

    /* libc's clone, not the raw system call: up to glibc 2.24 abort() signals a cached pid, and
     * only libc's wrapper resets that. */
    const int status =
        fg_wait_for_clone(clone(run_handler, stack + STACK_SIZE, 0, (void *)handler));
    syscall(SYS_munmap, stack, STACK_SIZE);

    const int code = WIFEXITED(status) ? WEXITSTATUS(status) : FAILED;
    return code == ABORTED    ? FG_HANDLER_ABORTS
           : code == RETURNED ? FG_HANDLER_RETURNS
                              : FG_HANDLER_UNKNOWN;
}
