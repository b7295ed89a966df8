#include "stalls/own_thread.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>

#include "base/seccomp.h"
#include "loader/dynamic.h"
#include "loader/real.h"

/* Used by glibc: setuid and similar calls wait until every thread has handled it. */
#define SETXID_SIGNAL 33

/* glibc creates threads with clone3 since 2.34, the release that added _Fork. */
static bool may_create_thread(void)
{
    fg_seccomp_probe();
    return fg_seccomp_allows(FG_CALL_CLONE3) || !fg_lookup("_Fork", false);
}

bool fg_own_thread_create(uintptr_t *pthread, fg_thread_routine *routine)
{
    fg_thread_creator *create = fg_real(FG_REAL_PTHREAD_CREATE);
    const uint64_t job_signals = ~FG_SIGNAL_BIT(SETXID_SIGNAL);
    uint64_t job_mask;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &job_signals, &job_mask, sizeof job_mask);
    if (!create || !may_create_thread() || create(pthread, NULL, routine, NULL) != 0)
        *pthread = 0;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &job_mask, NULL, sizeof job_mask);
    return *pthread;
}

void fg_own_thread_set_name(void)
{
    static const char name[] = FG_WATCHDOG_NAME;
    const int fd = fg_open(fg_proc_path(0, fg_tid(), "comm").text, O_WRONLY);
    if (fd >= 0) {
        fg_write(fd, name, sizeof name - 1);
        fg_close(fd);
    }
}

void fg_own_thread_join(uintptr_t pthread)
{
    static int (*join)(uintptr_t pthread, void **result);
    join = join ?: (void *)fg_lookup("pthread_join", false);
    if (join)
        join(pthread, NULL);
}

bool fg_is_own_thread(const struct fg_task *thread)
{
    return strcmp(thread->name, FG_WATCHDOG_NAME) == 0;
}
