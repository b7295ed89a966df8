/* The exec functions. Inside libc they call each other directly, so each needs its own wrapper. */
#include <errno.h>
#include <stdarg.h>

#include "adapters/adapters.h"
#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "hooks/exit.h"
#include "hooks/forking.h"
#include "hooks/lifecycle.h"
#include "hooks/unguarded_exec.h"
#include "loader/real.h"
#include "verdict/restart.h"

/* False, with errno set, if the exec is a restart and is refused. */
static bool may_exec(const struct fg_exec *exec)
{
    if (!fg_settings.is_enabled || !exec->program || !fg_is_memory_trusted())
        return true;
    if (fg_process.pid == fg_pid() && !fg_process.is_forked)
        fg_adapters_catch_up(FG_FOR_RESTARTS);
    if (!fg_restart_has_joined())
        return true;
    const int refused_site = fg_restart_review_exec(exec->call, exec->program, exec->searches_path,
                                                    exec->arguments, fg_adapters_any_running());
    if (refused_site) {
        fg_fork_note_refused_exec(refused_site);
        errno = EPERM;
    }
    return !refused_site;
}

/* "descriptor" is the program's, for fexecve only. */
static int guarded_exec(enum fg_wrapped called, const char *program, char *const *arguments,
                        char *const *environment, int descriptor)
{
    fg_start();
    /* C cannot forward variadic arguments, so execl* calls the function that takes an array. */
    const enum fg_wrapped function = called == FG_REAL_EXECL    ? FG_REAL_EXECV
                                     : called == FG_REAL_EXECLP ? FG_REAL_EXECVP
                                     : called == FG_REAL_EXECLE ? FG_REAL_EXECVE
                                                                : called;
    void *real = fg_real(function);
    const struct fg_exec exec = {
        .call = fg_wrapped_symbols[called],
        .program = program,
        .arguments = arguments,
        .environment = environment,
        .searches_path = function == FG_REAL_EXECVP || function == FG_REAL_EXECVPE,
    };
    if (!real)
        errno = ENOSYS;
    if (!real || !may_exec(&exec))
        return -1;
    struct fg_exec_record record;
    fg_exit_note_leaving();
    fg_process_ending();
    fg_exec_begin(&exec, &record);
    /* execv and execvp ignore the third argument. */
    const int result = function == FG_REAL_FEXECVE
                           ? ((typeof(&fexecve))real)(descriptor, arguments, environment)
                           : ((typeof(&execve))real)(program, arguments, environment);
    fg_exec_failed(&record);
    fg_restart_rewrite_markers();
    return result;
}

FG_EXPORT int execve(const char *path, char *const arguments[], char *const environment[])
{
    return guarded_exec(FG_REAL_EXECVE, path, arguments, environment, -1);
}

FG_EXPORT int execv(const char *path, char *const arguments[])
{
    return guarded_exec(FG_REAL_EXECV, path, arguments, environ, -1);
}

FG_EXPORT int execvp(const char *name, char *const arguments[])
{
    return guarded_exec(FG_REAL_EXECVP, name, arguments, environ, -1);
}

FG_EXPORT int execvpe(const char *name, char *const arguments[], char *const environment[])
{
    return guarded_exec(FG_REAL_EXECVPE, name, arguments, environment, -1);
}

FG_EXPORT int fexecve(int descriptor, char *const arguments[], char *const environment[])
{
    const struct fg_proc_path link = fg_proc_fd_path(0, descriptor);
    char target[512];
    const bool has_name = fg_read_link(link.text, target, sizeof target) && fg_exists(target);
    return guarded_exec(FG_REAL_FEXECVE, has_name ? target : link.text, arguments, environment,
                        descriptor);
}

static int exec_list(enum fg_wrapped called, const char *program, const char *first, va_list rest)
{
    va_list counted;
    va_copy(counted, rest);
    size_t count = 0;
    for (const char *argument = first; argument; argument = va_arg(counted, const char *))
        count++;
    va_end(counted);

    char *arguments[count + 1];
    arguments[0] = (char *)first;
    for (size_t i = 1; i <= count; i++)
        arguments[i] = va_arg(rest, char *);
    char *const *environment = called == FG_REAL_EXECLE ? va_arg(rest, char *const *) : environ;
    return guarded_exec(called, program, arguments, environment, -1);
}

#define LIST_WRAPPER(name, called)                                                                 \
    FG_EXPORT int name(const char *program, const char *first, ...)                                \
    {                                                                                              \
        va_list rest;                                                                              \
        va_start(rest, first);                                                                     \
        /* libc declares it nonnull, but programs pass NULL. volatile keeps our check. */          \
        const char *volatile may_be_null = first;                                                  \
        const int result = exec_list(called, program, may_be_null, rest);                          \
        va_end(rest);                                                                              \
        return result;                                                                             \
    }
LIST_WRAPPER(execl, FG_REAL_EXECL)
LIST_WRAPPER(execlp, FG_REAL_EXECLP)
LIST_WRAPPER(execle, FG_REAL_EXECLE)
