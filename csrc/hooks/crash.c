#include "hooks/crash.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/lock.h"
#include "hooks/fork_failure.h"
#include "loader/real.h"

static struct {
    pid_t pid; /* A vfork child shares this memory, and must leave it alone. */
    pid_t parent;
    struct fg_site site;
    struct sigaction jobs_action;
} watch;

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    int (*real)(int, const struct sigaction *, struct sigaction *) = fg_real(FG_REAL_SIGACTION);
    if (!real)
        errno = ENOSYS;
    return real ? real(number, action, old) : -1;
}

static void on_segfault(int number, siginfo_t *details, void *context)
{
    if (details->si_code == SEGV_MAPERR && !fg_lock_is_held_here())
        fg_fork_failure_segfault(&watch.site, (uintptr_t)details->si_addr, watch.parent);

    const struct sigaction jobs = watch.jobs_action;
    if (jobs.sa_flags & SA_RESETHAND)
        watch.jobs_action = (struct sigaction){.sa_handler = SIG_DFL};
    if (jobs.sa_handler == SIG_DFL || jobs.sa_handler == SIG_IGN) {
        /* A fault happens again on our return. A signal that was sent has to be sent again. */
        real_sigaction(number, &jobs, NULL);
        if (details->si_code <= 0)
            syscall(SYS_tgkill, fg_pid(), fg_tid(), number);
    } else if (jobs.sa_flags & SA_SIGINFO) {
        jobs.sa_sigaction(number, details, context);
    } else {
        jobs.sa_handler(number);
    }
}

/* With the job's mask and flags, so that its handler runs as it asked to. */
static int stand_in_for(const struct sigaction *jobs)
{
    struct sigaction ours = *jobs;
    if (jobs->sa_handler != SIG_IGN) {
        ours.sa_sigaction = on_segfault;
        ours.sa_flags |= SA_SIGINFO;
    }
    if (jobs->sa_sigaction != on_segfault)
        watch.jobs_action = *jobs;
    return real_sigaction(SIGSEGV, &ours, NULL);
}

FG_RUN_BY_CHILD void fg_crash_watch(const struct fg_site *site)
{
    if (site && site->memo) {
        watch.site = *site;
        watch.parent = (pid_t)syscall(SYS_getppid);
        struct sigaction inherited;
        if (real_sigaction(SIGSEGV, NULL, &inherited) == 0)
            stand_in_for(&inherited);
    }
    if (watch.parent) /* A grandchild lacks the same pages. */
        watch.pid = fg_pid();
}

bool fg_crash_is_watching(int number)
{
    return number == SIGSEGV && watch.pid && watch.pid == fg_pid();
}

int fg_crash_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    if (!fg_crash_is_watching(number))
        return real_sigaction(number, action, old);
    const struct sigaction previous = watch.jobs_action;
    const int result = action ? stand_in_for(action) : 0;
    if (old)
        *old = previous;
    return result;
}
