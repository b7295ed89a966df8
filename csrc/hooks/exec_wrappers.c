/* The exec functions. Inside libc they call each other directly, so each needs its own wrapper. */
#include <errno.h>
#include <stdarg.h>
#include <unistd.h>

#include "adapters/adapters.h"
#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "hooks/forking.h"
#include "hooks/lifecycle.h"
#include "hooks/unguarded_exec.h"
#include "loader/real.h"
#include "verdict/restart.h"

struct request {
    enum fg_wrapped called, real_function;
    const char *program;
    int descriptor; /* of the program, for fexecve */
    char *const *arguments, *const *environment;
};

static int call_real(const struct request *request, void *real)
{
    int (*by_descriptor)(int, char *const *, char *const *) = real;
    int (*by_name)(const char *, char *const *, char *const *) =
        real; /* execv ignores the third. */
    return request->real_function == FG_REAL_FEXECVE
               ? by_descriptor(request->descriptor, request->arguments, request->environment)
               : by_name(request->program, request->arguments, request->environment);
}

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

static int do_exec(const struct request *request)
{
    fg_start();
    void *real = fg_real(request->real_function);
    if (!real) {
        errno = ENOSYS;
        return -1;
    }
    const struct fg_exec start = {
        .call = fg_wrapped_symbols[request->called],
        .program = request->program,
        .arguments = request->arguments,
        .environment = request->environment,
        .searches_path =
            request->real_function == FG_REAL_EXECVP || request->real_function == FG_REAL_EXECVPE,
    };
    if (!may_exec(&start))
        return -1;
    struct fg_exec_record record;
    fg_process_ending();
    fg_exec_begin(&start, &record);
    const int result = call_real(request, real);
    fg_exec_failed(&record);
    fg_restart_rewrite_markers();
    return result;
}

static int exec_array(enum fg_wrapped function, const char *program, char *const *arguments,
                      char *const *environment)
{
    return do_exec(&(struct request){function, function, program, -1, arguments, environment});
}

FG_EXPORT int execve(const char *path, char *const arguments[], char *const environment[])
{
    return exec_array(FG_REAL_EXECVE, path, arguments, environment);
}

FG_EXPORT int execv(const char *path, char *const arguments[])
{
    return exec_array(FG_REAL_EXECV, path, arguments, environ);
}

FG_EXPORT int execvp(const char *name, char *const arguments[])
{
    return exec_array(FG_REAL_EXECVP, name, arguments, environ);
}

FG_EXPORT int execvpe(const char *name, char *const arguments[], char *const environment[])
{
    return exec_array(FG_REAL_EXECVPE, name, arguments, environment);
}

FG_EXPORT int fexecve(int descriptor, char *const arguments[], char *const environment[])
{
    const struct fg_proc_path link = fg_proc_fd_path(0, descriptor);
    char target[512];
    struct stat status;
    const bool has_name =
        fg_read_link(link.text, target, sizeof target) && fg_stat(target, &status);
    return do_exec(&(struct request){FG_REAL_FEXECVE, FG_REAL_FEXECVE,
                                     has_name ? target : link.text, descriptor, arguments,
                                     environment});
}

/* C cannot forward variadic arguments, so they go to the exec function that takes an array. */
static int exec_list(enum fg_wrapped called, enum fg_wrapped real_function, const char *program,
                     const char *first, va_list rest)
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
    return do_exec(&(struct request){called, real_function, program, -1, arguments, environment});
}

#define LIST_WRAPPER(name, called, real_function)                                                  \
    FG_EXPORT int name(const char *program, const char *first, ...)                                \
    {                                                                                              \
        va_list rest;                                                                              \
        va_start(rest, first);                                                                     \
        /* libc declares it nonnull, but programs pass NULL. volatile keeps our check. */          \
        const char *volatile may_be_null = first;                                                  \
        const int result = exec_list(called, real_function, program, may_be_null, rest);           \
        va_end(rest);                                                                              \
        return result;                                                                             \
    }
LIST_WRAPPER(execl, FG_REAL_EXECL, FG_REAL_EXECV)
LIST_WRAPPER(execlp, FG_REAL_EXECLP, FG_REAL_EXECVP)
LIST_WRAPPER(execle, FG_REAL_EXECLE, FG_REAL_EXECVE)
