/* The libc functions that the shim wraps, and the real definition that each wrapper calls. */
#pragma once

#include <signal.h>

#include "loader/objects.h"

/* The identifier here, and the symbol. */
#define FG_WRAPPED(X)                                                                              \
    X(FORK, fork)                                                                                  \
    X(FORK_ALIAS, __fork)                                                                          \
    X(FORKPTY, forkpty)                                                                            \
    X(DAEMON, daemon)                                                                              \
    X(REGISTER_ATFORK, __register_atfork)                                                          \
    X(PTHREAD_ATFORK, pthread_atfork)                                                              \
    X(PTHREAD_CREATE, pthread_create)                                                              \
    X(CXA_FINALIZE, __cxa_finalize)                                                                \
    X(EXIT, _exit)                                                                                 \
    X(EXIT_ALIAS, _Exit)                                                                           \
    X(WAIT, wait)                                                                                  \
    X(WAITPID, waitpid)                                                                            \
    X(WAIT3, wait3)                                                                                \
    X(WAIT4, wait4)                                                                                \
    X(WAITID, waitid)                                                                              \
    X(KILL, kill)                                                                                  \
    X(KILLPG, killpg)                                                                              \
    X(SIGACTION, sigaction)                                                                        \
    X(SIGNAL, signal)                                                                              \
    X(SETUID, setuid)                                                                              \
    X(SETEUID, seteuid)                                                                            \
    X(SETREUID, setreuid)                                                                          \
    X(SETRESUID, setresuid)                                                                        \
    X(EXECVE, execve)                                                                              \
    X(EXECL, execl)                                                                                \
    X(EXECLE, execle)                                                                              \
    X(EXECLP, execlp)                                                                              \
    X(FEXECVE, fexecve)                                                                            \
    X(EXECV, execv)                                                                                \
    X(EXECVP, execvp)                                                                              \
    X(EXECVPE, execvpe)                                                                            \
    X(POSIX_SPAWN, posix_spawn)                                                                    \
    X(POSIX_SPAWNP, posix_spawnp)                                                                  \
    X(SYSTEM, system)                                                                              \
    X(POPEN, popen)

#define FG_AS_ENUM(id, symbol) FG_REAL_##id,
enum fg_wrapped {
    FG_WRAPPED(FG_AS_ENUM) FG_WRAPPED_COUNT
};

/* install() wraps only the functions before this one, since it does not guard other programs. */
#define FG_ATTACHED_COUNT FG_REAL_POSIX_SPAWN

extern const char fg_wrapped_symbols[FG_WRAPPED_COUNT][20];

/* Call once, in a constructor. Returns whether the shim is preloaded, and so comes before libc. */
bool fg_real_resolve(void);

/* NULL if no loaded object defines it. */
void *fg_real(enum fg_wrapped function);

/* Inside the shim, a plain call of sigaction would reach our own wrapper. */
int fg_real_sigaction(int number, const struct sigaction *action, struct sigaction *old);

/* The job's SIGABRT handler would bury our message in a backtrace, or turn the abort into an
 * ordinary exit, as libinfinipath's does. */
_Noreturn void fg_abort_without_handler(void);

/* An address inside libc.so itself. */
uintptr_t fg_real_libc_address(void);

/* Up to glibc 2.33, libpthread and libutil define some of the functions too. */
bool fg_is_part_of_libc(const char *path);
