#include "base/lock.h"

#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/system.h"

#define SIGNAL_BIT(number) (UINT64_C(1) << ((number) - 1))

/* Blocking a signal that an instruction raises would turn it into a silent kill. */
static const uint64_t deferrable_signals =
    ~(SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) | SIGNAL_BIT(SIGILL) | SIGNAL_BIT(SIGFPE) |
      SIGNAL_BIT(SIGTRAP) | SIGNAL_BIT(SIGSYS));

/* The holder's process id, so that a child made by a raw clone can tell a lock it inherited. */
static pid_t holder FG_WRITTEN_AT_FORK(1) __attribute__((aligned(4096)));
/* Its address tells the thread, with no system call. */
static const int *holders_errno FG_WRITTEN_AT_FORK(2);

struct fg_held fg_lock(void)
{
    struct fg_held held = {.caller_errno = errno};
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &deferrable_signals, &held.signal_mask, 8);

    const pid_t self = fg_pid();
    /* If the stack ran out under the holder, the job's crash handler may fork or exit on that
     * thread. It takes the lock over, since the holder will not go on. */
    while (__atomic_exchange_n(&holder, self, __ATOMIC_ACQUIRE) == self &&
           !fg_lock_is_held_here()) {
        const struct timespec pause = {.tv_nsec = 20000};
        syscall(SYS_nanosleep, &pause, NULL);
    }
    holders_errno = &errno;
    return held;
}

void fg_unlock(struct fg_held held)
{
    fg_peek_finish();
    holders_errno = NULL;
    __atomic_store_n(&holder, 0, __ATOMIC_RELEASE);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &held.signal_mask, NULL, 8);
    errno = held.caller_errno;
}

bool fg_lock_is_held_here(void)
{
    return holders_errno == &errno;
}

FG_RUN_BY_CHILD void fg_lock_forget_holder(void)
{
    if (holder) { /* Writing would cost every child a copied page. */
        holder = 0;
        holders_errno = NULL;
    }
}
