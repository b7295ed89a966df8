/* Wrappers for the functions that start a program inside libc, bypassing our fork and exec. */
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>

#include "hooks/lifecycle.h"
#include "hooks/unguarded_exec.h"
#include "loader/real.h"

#ifdef __x86_64__
/* Wrap only the newer symbol version. The older one runs a script without "#!" through sh. */
__asm__(".symver posix_spawn, posix_spawn@@@GLIBC_2.15");
__asm__(".symver posix_spawnp, posix_spawnp@@@GLIBC_2.15");
#endif

static int spawn(enum fg_wrapped function, pid_t *child, const char *program,
                 const posix_spawn_file_actions_t *actions, const posix_spawnattr_t *attributes,
                 char *const *arguments, char *const *environment)
{
    fg_start();
    typeof(&posix_spawn) real = fg_real(function);
    const struct fg_exec start = {
        .call = fg_wrapped_symbols[function],
        .program = program,
        .arguments = arguments,
        .environment = environment,
        .searches_path = function == FG_REAL_POSIX_SPAWNP,
        .makes_child = true,
    };
    struct fg_exec_record record;
    fg_exec_begin(&start, &record);
    const int failure = real(child, program, actions, attributes, arguments, environment);
    if (failure)
        fg_exec_failed(&record);
    return failure;
}

FG_EXPORT int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                          const posix_spawnattr_t *attributes, char *const arguments[],
                          char *const environment[])
{
    return spawn(FG_REAL_POSIX_SPAWN, child, path, actions, attributes, arguments, environment);
}

FG_EXPORT int posix_spawnp(pid_t *child, const char *name,
                           const posix_spawn_file_actions_t *actions,
                           const posix_spawnattr_t *attributes, char *const arguments[],
                           char *const environment[])
{
    return spawn(FG_REAL_POSIX_SPAWNP, child, name, actions, attributes, arguments, environment);
}

/* Not inlined, so that the wrapper makes a tail call and does not appear in the job's stacks. */
static __attribute__((noinline)) void *before_shell(enum fg_wrapped function, const char *command)
{
    fg_start();
    const struct fg_exec start = {
        .call = fg_wrapped_symbols[function],
        .program = command ? "/bin/sh" : NULL,
        .arguments = (char *const[]){"sh", "-c", (char *)command, NULL},
        .environment = environ,
        .makes_child = true,
    };
    struct fg_exec_record record;
    fg_exec_begin(&start, &record);
    return fg_real(function);
}

FG_EXPORT int system(const char *command)
{
    typeof(&system) real = before_shell(FG_REAL_SYSTEM, command);
    return real(command);
}

FG_EXPORT FILE *popen(const char *command, const char *mode)
{
    typeof(&popen) real = before_shell(FG_REAL_POPEN, command);
    return real(command, mode);
}
