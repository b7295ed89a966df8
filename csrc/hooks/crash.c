#include "hooks/crash.h"

#include "base/lock.h"
#include "hooks/fork_failure.h"
#include "loader/real.h"

static struct {
    pid_t pid; /* A vfork child shares this memory, and must leave it alone. */
    pid_t parent;
    struct fg_site site;
    struct sigaction jobs_action;
} watch;

static void on_segfault(int number, siginfo_t *info, void *context)
{
    if (info->si_code == SEGV_MAPERR && !fg_lock_is_held_here())
        fg_fork_failure_segfault(&watch.site, (uintptr_t)info->si_addr, watch.parent);

    const struct sigaction jobs = watch.jobs_action;
    if (jobs.sa_flags & SA_RESETHAND)
        watch.jobs_action = (struct sigaction){.sa_handler = SIG_DFL};
    if (jobs.sa_handler == SIG_DFL || jobs.sa_handler == SIG_IGN) {
        /* A fault recurs when we return. A signal that came from kill has to be sent again. */
        fg_real_sigaction(number, &jobs, NULL);
        if (info->si_code <= 0)
            syscall(SYS_tgkill, fg_pid(), fg_tid(), number);
    } else if (jobs.sa_flags & SA_SIGINFO) {
        jobs.sa_sigaction(number, info, context);
    } else {
        jobs.sa_handler(number);
    }
}

/* Installs our handler with the job's mask and flags, so that the job's handler runs under them. */
static int install_in_front_of(const struct sigaction *jobs)
{
    struct sigaction ours = *jobs;
    if (jobs->sa_handler != SIG_IGN) {
        ours.sa_sigaction = on_segfault;
        ours.sa_flags |= SA_SIGINFO;
    }
    if (jobs->sa_sigaction != on_segfault)
        watch.jobs_action = *jobs;
    return fg_real_sigaction(SIGSEGV, &ours, NULL);
}

FG_RUN_BY_CHILD void fg_crash_watch(const struct fg_site *site)
{
    if (site && site->details) {
        watch.site = *site;
        watch.parent = (pid_t)syscall(SYS_getppid);
        struct sigaction inherited;
        if (fg_real_sigaction(SIGSEGV, NULL, &inherited) == 0)
            install_in_front_of(&inherited);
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
        return fg_real_sigaction(number, action, old);
    const struct sigaction previous = watch.jobs_action;
    const int result = action ? install_in_front_of(action) : 0;
    if (old)
        *old = previous;
    return result;
}
