#include "base/lock.h"

#include <errno.h>
#include <signal.h>
#include <time.h>

#include "base/peek.h"

/* If a fault raises a signal that is blocked, the kernel kills the process and runs no handler. */
static const uint64_t deferrable_signals =
    ~(FG_SIGNAL_BIT(SIGSEGV) | FG_SIGNAL_BIT(SIGBUS) | FG_SIGNAL_BIT(SIGILL) |
      FG_SIGNAL_BIT(SIGFPE) | FG_SIGNAL_BIT(SIGTRAP) | FG_SIGNAL_BIT(SIGSYS));

/* A pid, not a flag: the child of a raw clone runs no fork handler, and must ignore a lock that its
 * parent held. */
static pid_t holder FG_WRITTEN_AT_FORK(1) __attribute__((aligned(4096)));
/* The address of errno identifies the holding thread without a system call. */
static const int *holders_errno FG_WRITTEN_AT_FORK(2);

struct fg_held fg_lock(void)
{
    struct fg_held held = {.caller_errno = errno};
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &deferrable_signals, &held.signal_mask, 8);

    held.pid = fg_pid();
    /* After a stack overflow inside the shim, the job's crash handler may fork or exit on the
     * holding thread. It takes the lock over, because the interrupted code never resumes. */
    while (__atomic_exchange_n(&holder, held.pid, __ATOMIC_ACQUIRE) == held.pid &&
           !fg_lock_is_held_here()) {
        const struct timespec pause = {.tv_nsec = 20000};
        syscall(SYS_nanosleep, &pause, NULL);
    }
    holders_errno = &errno;
    return held;
}

void fg_unlock(const struct fg_held *held)
{
    fg_peek_close();
    holders_errno = NULL;
    __atomic_store_n(&holder, 0, __ATOMIC_RELEASE);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &held->signal_mask, NULL, 8);
    errno = held->caller_errno;
}

bool fg_lock_is_held_here(void)
{
    return holders_errno == &errno;
}

FG_RUN_BY_CHILD void fg_lock_forget_holder(void)
{
    if (holder) { /* An unconditional write would make every child copy the page. */
        holder = 0;
        holders_errno = NULL;
    }
}
