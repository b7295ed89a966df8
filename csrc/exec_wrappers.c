/* The exec functions that shells, launchers and Python use. Inside libc they call each other
 * directly, so each needs its own wrapper. */
#include <errno.h>
#include <unistd.h>

#include "exec.h"
#include "lifecycle.h"
#include "real.h"

static int exec_through(enum fg_wrapped function, const char *program, char *const *arguments,
                        char *const *environment)
{
    fg_start();
    int (*real)(const char *, char *const *, char *const *) = fg_real(function);
    if (!real) {
        errno = ENOSYS;
        return -1;
    }
    struct fg_exec_note note;
    fg_exec_begin(program, function == FG_REAL_EXECVP || function == FG_REAL_EXECVPE, environment,
                  &note);
    const int result = real(program, arguments, environment); /* Two of them ignore the third. */
    fg_exec_failed(&note);
    return result;
}

FG_EXPORT int execve(const char *path, char *const arguments[], char *const environment[])
{
    return exec_through(FG_REAL_EXECVE, path, arguments, environment);
}

FG_EXPORT int execv(const char *path, char *const arguments[])
{
    return exec_through(FG_REAL_EXECV, path, arguments, environ);
}

FG_EXPORT int execvp(const char *name, char *const arguments[])
{
    return exec_through(FG_REAL_EXECVP, name, arguments, environ);
}

FG_EXPORT int execvpe(const char *name, char *const arguments[], char *const environment[])
{
    return exec_through(FG_REAL_EXECVPE, name, arguments, environment);
}
