/* Wrappers for libc's fork, fork handler, thread, exit and signal functions.
 *
 * Not vfork, whose child would return through the wrapper's frame, and which runs no handlers.
 * Not dlopen, which would lose its caller's RUNPATH. */
#include <errno.h>

#include "base/settings.h"
#include "cures/sigterm.h"
#include "endings/exceptions.h"
#include "hooks/exit.h"
#include "hooks/forking.h"
#include "hooks/lifecycle.h"
#include "hooks/python_hooks.h"
#include "loader/hidden_handlers.h"
#include "loader/real.h"
#include "stalls/watchdog.h"
#include "threads/creation.h"

/* Each of these functions takes up to four arguments, and ignores the rest. */
static FG_RUN_BY_CHILD pid_t guarded_fork(enum fg_wrapped function, uintptr_t caller, fg_word a,
                                          fg_word b, fg_word c, fg_word d)
{
    fg_start();
    pid_t (*real)(fg_word, fg_word, fg_word, fg_word) = fg_real(function);
    struct fg_fork_state outer;
    if (!real)
        errno = ENOSYS;
    if (!real || !fg_fork_begin(fg_wrapped_symbols[function], caller, &outer))
        return -1;
    if (function == FG_REAL_DAEMON)
        fg_process_ending(); /* libc ends the parent without calling our _exit. */
    const pid_t child = real(a, b, c, d);
    fg_fork_end(&outer, child);
    return child;
}

FG_EXPORT FG_RUN_BY_CHILD pid_t fork(void)
{
    return guarded_fork(FG_REAL_FORK, FG_CALL_SITE, 0, 0, 0, 0);
}

FG_EXPORT pid_t __fork(void) __attribute__((alias("fork"), nothrow));

FG_EXPORT pid_t forkpty(fg_word master, fg_word name, fg_word terminal, fg_word size)
{
    return guarded_fork(FG_REAL_FORKPTY, FG_CALL_SITE, master, name, terminal, size);
}

FG_EXPORT int daemon(int keep_directory, int keep_streams)
{
    return guarded_fork(FG_REAL_DAEMON, FG_CALL_SITE, (fg_word)keep_directory,
                        (fg_word)keep_streams, 0, 0);
}

FG_EXPORT int __register_atfork(fg_handler prepare, fg_handler parent, fg_handler child,
                                void *library)
{
    fg_start();
    int (*real)(fg_handler, fg_handler, fg_handler, void *) = fg_real(FG_REAL_REGISTER_ATFORK);
    if (!real)
        return ENOSYS;
    if (!fg_is_watching())
        return real(prepare, parent, child, library);

    const struct fg_held held = fg_enter();
    const fg_handler guarded =
        fg_handlers_add(&(struct fg_registration){prepare, parent, child, library});
    if (guarded != prepare)
        fg_python_hooks_install();
    fg_unlock(&held);
    if (guarded != prepare)
        fg_python_hooks_request();
    return real(guarded, parent, child, library);
}

/* Only old binaries call this one. libc never unregisters their handlers. */
FG_EXPORT int pthread_atfork(fg_handler prepare, fg_handler parent, fg_handler child)
{
    return __register_atfork(prepare, parent, child, NULL);
}

FG_EXPORT int pthread_create(uintptr_t *pthread, const void *attributes, fg_thread_routine *routine,
                             void *argument)
{
    fg_start();
    fg_thread_creator *real = fg_real(FG_REAL_PTHREAD_CREATE);
    if (!real)
        return EAGAIN;
    return fg_settings.is_enabled && fg_is_memory_trusted()
               ? fg_thread_create(real, FG_CALL_SITE, pthread, attributes, routine, argument)
               : real(pthread, attributes, routine, argument);
}

/* Every library calls this as it is unloaded, and libc then drops the library's fork handlers. */
FG_EXPORT void __cxa_finalize(void *library)
{
    fg_start();
    void (*real)(void *) = fg_real(FG_REAL_CXA_FINALIZE);
    if (real)
        real(library);
    fg_on_library_unload(library);
}

/* Workers exit this way, which runs no destructors, so their last counts must be written here. */
FG_EXPORT FG_RUN_BY_CHILD void _exit(int status)
{
    fg_watchdog_note_exit(status);
    fg_exit_note(status);
    fg_process_ending();
    void (*real)(int) = fg_real(FG_REAL_EXIT);
    if (real)
        real(status);
    for (;;)
        syscall(SYS_exit_group, status);
}

FG_EXPORT void _Exit(int status) __attribute__((alias("_exit"), noreturn, nothrow));

FG_EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    fg_start();
    if (number == SIGTERM && action)
        fg_sigterm_note_change(action);
    if (action)
        fg_exceptions_note_sigaction(number, action, FG_CALL_SITE);
    return fg_visible_sigaction(number, action, old);
}

FG_EXPORT sighandler_t signal(int number, sighandler_t handler)
{
    fg_start();
    if (!fg_has_hidden_handler(number)) {
        sighandler_t (*real)(int, sighandler_t) = fg_real(FG_REAL_SIGNAL);
        return real ? real(number, handler) : SIG_ERR;
    }
    const struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    struct sigaction old;
    return fg_visible_sigaction(number, &action, &old) == 0 ? old.sa_handler : SIG_ERR;
}

/* Every library's start-up code calls this profiling hook if it is defined. That is how we see a
 * dlopen, on the calling thread. A program built with -pg defines and uses its own. */
FG_EXPORT void __gmon_start__(void)
{
    fg_on_library_load();
}

/* ASan refuses to start after a preloaded library, in case that wraps malloc. We do not. */
FG_EXPORT const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
