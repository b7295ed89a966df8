#include "hooks/crash.h"

#include "base/lock.h"
#include "hooks/fork_failure.h"
#include "loader/hidden_handlers.h"

static pid_t parent;
static struct fg_site fork_site;

static void on_segfault(int number, const siginfo_t *info)
{
    (void)number;
    if (info->si_code == SEGV_MAPERR && !fg_lock_is_held_here())
        fg_fork_failure_segfault(&fork_site, (uintptr_t)info->si_addr, parent);
}

FG_RUN_BY_CHILD void fg_crash_watch(const struct fg_site *site)
{
    fg_hidden_handlers_in_child();
    if (site && site->details) {
        fork_site = *site;
        parent = (pid_t)syscall(SYS_getppid);
        fg_hidden_handler_add(SIGSEGV, on_segfault);
    }
}
