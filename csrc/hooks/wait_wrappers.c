/* Wrappers for libc's wait and kill functions, which show how each child ended. */
#include <errno.h>
#include <signal.h>
#include <sys/wait.h>

#include "base/settings.h"
#include "endings/reaping.h"
#include "hooks/lifecycle.h"
#include "loader/real.h"

/* Before the shim has started, another library's constructor may be the caller. */
static void *real_function(enum fg_wrapped function)
{
    fg_start();
    void *real = fg_real(function);
    if (!real)
        errno = ENOSYS;
    return real;
}

static pid_t noted(pid_t child, const int *status)
{
    if (child > 0 && fg_settings.is_enabled && (WIFEXITED(*status) || WIFSIGNALED(*status)))
        fg_reaping_note_end(child, WIFSIGNALED(*status) ? WTERMSIG(*status) : 0,
                            WIFEXITED(*status) ? WEXITSTATUS(*status) : 0);
    return child;
}

FG_EXPORT pid_t wait(int *status)
{
    typeof(&wait) real = real_function(FG_REAL_WAIT);
    int own, *kept = status ?: &own;
    return real ? noted(real(kept), kept) : -1;
}

FG_EXPORT pid_t waitpid(pid_t pid, int *status, int options)
{
    typeof(&waitpid) real = real_function(FG_REAL_WAITPID);
    int own, *kept = status ?: &own;
    return real ? noted(real(pid, kept, options), kept) : -1;
}

FG_EXPORT pid_t wait3(int *status, int options, struct rusage *usage)
{
    typeof(&wait3) real = real_function(FG_REAL_WAIT3);
    int own, *kept = status ?: &own;
    return real ? noted(real(kept, options, usage), kept) : -1;
}

FG_EXPORT pid_t wait4(pid_t pid, int *status, int options, struct rusage *usage)
{
    typeof(&wait4) real = real_function(FG_REAL_WAIT4);
    int own, *kept = status ?: &own;
    return real ? noted(real(pid, kept, options, usage), kept) : -1;
}

FG_EXPORT int waitid(idtype_t type, id_t id, siginfo_t *info, int options)
{
    typeof(&waitid) real = real_function(FG_REAL_WAITID);
    const int result = real ? real(type, id, info, options) : -1;
    if (result || !info || !info->si_pid || options & WNOWAIT || !fg_settings.is_enabled)
        return result;
    if (info->si_code == CLD_EXITED)
        fg_reaping_note_end(info->si_pid, 0, info->si_status);
    else if (info->si_code == CLD_KILLED || info->si_code == CLD_DUMPED)
        fg_reaping_note_end(info->si_pid, info->si_status, 0);
    return 0;
}

FG_EXPORT int kill(pid_t pid, int number)
{
    typeof(&kill) real = real_function(FG_REAL_KILL);
    if (fg_settings.is_enabled)
        fg_reaping_note_signal(pid, number);
    return real ? real(pid, number) : -1;
}

FG_EXPORT int killpg(pid_t group, int number)
{
    typeof(&killpg) real = real_function(FG_REAL_KILLPG);
    if (fg_settings.is_enabled && group > 0)
        fg_reaping_note_signal(-group, number);
    return real ? real(group, number) : -1;
}
