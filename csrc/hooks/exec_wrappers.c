/* The exec functions. Inside libc they call each other directly, so each needs its own wrapper. */
#include <errno.h>
#include <stdarg.h>
#include <unistd.h>

#include "base/text.h"
#include "hooks/exec.h"
#include "hooks/lifecycle.h"
#include "hooks/restart.h"
#include "loader/real.h"

struct request {
    enum fg_wrapped called, passed_to;
    const char *program;
    int descriptor; /* of the program, for fexecve */
    char *const *arguments, *const *environment;
};

static int pass_on(const struct request *request, void *real)
{
    int (*by_descriptor)(int, char *const *, char *const *) = real;
    int (*by_name)(const char *, char *const *, char *const *) = real; /* Two ignore the third. */
    return request->passed_to == FG_REAL_FEXECVE
               ? by_descriptor(request->descriptor, request->arguments, request->environment)
               : by_name(request->program, request->arguments, request->environment);
}

static int carry_out(const struct request *request)
{
    fg_start();
    void *real = fg_real(request->passed_to);
    if (!real) {
        errno = ENOSYS;
        return -1;
    }
    const bool searches_path =
        request->passed_to == FG_REAL_EXECVP || request->passed_to == FG_REAL_EXECVPE;
    if (!fg_restart_may_exec(fg_wrapped_symbols[request->called], request->program, searches_path,
                             request->arguments))
        return -1;
    struct fg_exec_note note;
    const struct fg_exec start = {
        .call = fg_wrapped_symbols[request->called],
        .program = request->program,
        .arguments = request->arguments,
        .environment = request->environment,
        .searches_path = searches_path,
    };
    fg_process_ending();
    fg_exec_begin(&start, &note);
    const int result = pass_on(request, real);
    fg_exec_failed(&note);
    fg_restart_exec_failed();
    return result;
}

static int exec_array(enum fg_wrapped function, const char *program, char *const *arguments,
                      char *const *environment)
{
    return carry_out(&(struct request){function, function, program, -1, arguments, environment});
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
    char link[32], target[512];
    struct fg_text text = FG_TEXT(link);
    fg_text_add(&text, "/proc/self/fd/");
    fg_text_number(&text, descriptor);
    struct stat status;
    const bool has_name = fg_read_link(link, target, sizeof target) && fg_stat(target, &status);
    return carry_out(&(struct request){FG_REAL_FEXECVE, FG_REAL_FEXECVE, has_name ? target : link,
                                       descriptor, arguments, environment});
}

/* A list cannot be passed on as one, so it goes to the function that takes an array. */
static int exec_list(enum fg_wrapped called, enum fg_wrapped passed_to, const char *program,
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
    return carry_out(&(struct request){called, passed_to, program, -1, arguments, environment});
}

#define LIST_WRAPPER(name, called, passed_to)                                                      \
    FG_EXPORT int name(const char *program, const char *first, ...)                                \
    {                                                                                              \
        va_list rest;                                                                              \
        va_start(rest, first);                                                                     \
        /* libc's header promises that it is not NULL, and programs pass NULL all the same. */     \
        const char *volatile unpromised = first;                                                   \
        const int result = exec_list(called, passed_to, program, unpromised, rest);                \
        va_end(rest);                                                                              \
        return result;                                                                             \
    }
LIST_WRAPPER(execl, FG_REAL_EXECL, FG_REAL_EXECV)
LIST_WRAPPER(execlp, FG_REAL_EXECLP, FG_REAL_EXECVP)
LIST_WRAPPER(execle, FG_REAL_EXECLE, FG_REAL_EXECVE)
