#include "loader/hidden_handlers.h"

#include <errno.h>

#include "base/system.h"
#include "loader/real.h"

static pid_t
    owner FG_WRITTEN_AT_FORK(2); /* A vfork child shares this memory, and must leave it alone. */

static struct handler {
    fg_signal_observer *observer;
    struct sigaction jobs_action;
} handlers[3];

static struct handler *handler_of(int number)
{
    const int index = number == SIGSEGV ? 0 : number == SIGABRT ? 1 : number == SIGTERM ? 2 : -1;
    return index < 0 ? NULL : &handlers[index];
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    struct handler *handler = handler_of(number);
    const int caller_errno = errno;
    if (handler->observer)
        handler->observer(number, info);
    errno = caller_errno;

    const struct sigaction jobs = handler->jobs_action;
    if (jobs.sa_flags & SA_RESETHAND)
        handler->jobs_action = (struct sigaction){.sa_handler = SIG_DFL};
    if (jobs.sa_handler == SIG_DFL || jobs.sa_handler == SIG_IGN) {
        /* A fault recurs when we return. Any other signal has to be sent again. */
        fg_real_sigaction(number, &jobs, NULL);
        if (number != SIGSEGV || info->si_code <= 0)
            syscall(SYS_tgkill, fg_pid(), fg_tid(), number);
    } else if (jobs.sa_flags & SA_SIGINFO) {
        jobs.sa_sigaction(number, info, context);
    } else {
        jobs.sa_handler(number);
    }
}

/* Installs our handler with the job's mask and flags, so that the job's handler runs under them. */
static int install_in_front_of(int number, const struct sigaction *jobs)
{
    struct sigaction ours = *jobs;
    /* The kernel drops a SIGTERM that the first process of a PID namespace does not handle. */
    const bool is_ignored = jobs->sa_handler == SIG_IGN ||
                            (jobs->sa_handler == SIG_DFL && number == SIGTERM && owner == 1);
    if (!is_ignored) {
        ours.sa_sigaction = on_signal;
        ours.sa_flags |= SA_SIGINFO;
    }
    if (jobs->sa_sigaction != on_signal)
        handler_of(number)->jobs_action = *jobs;
    return fg_real_sigaction(number, &ours, NULL);
}

void fg_hidden_handler_add(int number, fg_signal_observer *observer)
{
    struct sigaction current;
    owner = fg_pid();
    handler_of(number)->observer = observer;
    if (fg_real_sigaction(number, NULL, &current) == 0)
        install_in_front_of(number, &current);
}

static void remove_handler(int number)
{
    struct handler *handler = handler_of(number);
    struct sigaction current;
    if (handler->observer && fg_real_sigaction(number, NULL, &current) == 0 &&
        current.sa_sigaction == on_signal)
        fg_real_sigaction(number, &handler->jobs_action, NULL);
    handler->observer = NULL;
}

FG_RUN_BY_CHILD void fg_hidden_handlers_in_child(void)
{
    if (!owner)
        return;
    owner = fg_pid();
    remove_handler(SIGABRT);
    remove_handler(SIGTERM);
}

bool fg_has_hidden_handler(int number)
{
    const struct handler *handler = owner ? handler_of(number) : NULL;
    return handler && handler->observer && owner == fg_pid();
}

int fg_visible_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    struct sigaction previous;
    if (!fg_has_hidden_handler(number) || fg_real_sigaction(number, NULL, &previous) != 0)
        return fg_real_sigaction(number, action, old);
    /* Ours is gone if the job has used a function that we do not wrap. */
    if (previous.sa_sigaction == on_signal)
        previous = handler_of(number)->jobs_action;
    const int result = action ? install_in_front_of(number, action) : 0;
    if (old)
        *old = previous;
    return result;
}
