#include "cures/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>

#include "base/text.h"

/* Until its exec the child shares the parent's memory, so it makes only raw system calls. libc's
 * setreuid, for example, would change the user of the parent's threads. */

#define LAST_SIGNAL 64

struct kernel_sigaction {
    void (*handler)(int);
    unsigned long flags;
    void (*restorer)(void);
    uint64_t mask;
};

static bool set_inheritable(int64_t fd)
{
    return syscall(SYS_fcntl, fd, F_SETFD, 0) == 0;
}

static bool arrange_descriptors(const struct fg_spawn_request *request)
{
    for (int64_t i = 0; i < request->kept_count; i++) {
        if (request->kept[i] != request->error_pipe && !set_inheritable(request->kept[i]))
            return false;
    }
    for (size_t i = 0; i < FG_COUNT(request->parents_ends); i++) {
        if (request->parents_ends[i] >= 0 && syscall(SYS_close, request->parents_ends[i]) != 0)
            return false;
    }

    /* Move a source that has a lower stream's number, or dup3 would overwrite it before its use. */
    int64_t sources[3];
    for (int stream = 0; stream < 3; stream++) {
        sources[stream] = request->streams[stream];
        if (sources[stream] >= 0 && sources[stream] < stream &&
            (sources[stream] = syscall(SYS_fcntl, sources[stream], F_DUPFD_CLOEXEC, 3)) < 0)
            return false;
    }
    for (int stream = 0; stream < 3; stream++) {
        if (sources[stream] == stream
                ? !set_inheritable(stream)
                : sources[stream] >= 0 && syscall(SYS_dup3, sources[stream], stream, 0) < 0)
            return false;
    }
    return true;
}

/* The parent's signal handlers must not run in the child, which shares its memory. */
static void reset_signals(bool restores_pythons)
{
    for (int number = 1; number <= LAST_SIGNAL; number++) {
        struct kernel_sigaction action;
        if (syscall(SYS_rt_sigaction, number, NULL, &action, 8) != 0 || action.handler == SIG_DFL)
            continue;
        const bool is_pythons = number == SIGPIPE || number == SIGXFSZ;
        if (action.handler != SIG_IGN || (is_pythons && restores_pythons))
            syscall(SYS_rt_sigaction, number, &(struct kernel_sigaction){0}, NULL, 8);
    }
}

static bool take_identity(const struct fg_spawn_request *request)
{
    if (request->umask >= 0)
        syscall(SYS_umask, request->umask);
    return (!request->starts_session || syscall(SYS_setsid) >= 0) &&
           (request->process_group < 0 || syscall(SYS_setpgid, 0, request->process_group) == 0) &&
           (request->group_count < 0 ||
            syscall(SYS_setgroups, request->group_count, request->groups) == 0) &&
           (request->group < 0 || syscall(SYS_setregid, request->group, request->group) == 0) &&
           (request->user < 0 || syscall(SYS_setreuid, request->user, request->user) == 0);
}

static void close_others(const struct fg_spawn_request *request)
{
    int first = 3;
    for (int64_t i = 0; i < request->kept_count; i++) {
        if (request->kept[i] >= first) {
            fg_close_range(first, request->kept[i] - 1);
            first = request->kept[i] + 1;
        }
    }
    fg_close_range(first, INT32_MAX);
}

/* Like a search of PATH, this reports the first error other than ENOENT or ENOTDIR. */
static void exec_first(const struct fg_spawn_request *request)
{
    int first_error = 0;
    for (char *const *path = request->executables; *path; path++) {
        syscall(SYS_execve, *path, request->arguments,
                request->environment ? request->environment : environ);
        if (!first_error && errno != ENOENT && errno != ENOTDIR)
            first_error = errno;
    }
    if (first_error)
        errno = first_error;
}

/* Returns only on failure, with the stage that failed. */
static const char *become_program(const struct fg_spawn_request *request, uint64_t signal_mask)
{
    if (!arrange_descriptors(request))
        return "noexec";
    if (request->directory && syscall(SYS_chdir, request->directory) != 0)
        return request->directory_failure;
    if (!take_identity(request))
        return "noexec";
    if (request->closes_others)
        close_others(request);
    reset_signals(request->restores_signals);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &signal_mask, NULL, sizeof signal_mask);
    exec_first(request);
    return "";
}

static __attribute__((noinline)) _Noreturn void run_child(const struct fg_spawn_request *request,
                                                          uint64_t signal_mask)
{
    const char *stage = become_program(request, signal_mask);
    char report[64];
    struct fg_text text = FG_TEXT(report);
    fg_text_format(&text, "OSError:%x:%s", errno, stage);
    syscall(SYS_write, request->error_pipe, text.data, text.length);
    for (;;)
        syscall(SYS_exit_group, 255);
}

static __attribute__((noinline)) pid_t start_child(const struct fg_spawn_request *request,
                                                   uint64_t signal_mask)
{
    const pid_t child = vfork();
    if (child == 0)
        run_child(request, signal_mask);
    return child < 0 ? -errno : child;
}

pid_t fg_spawn(const struct fg_spawn_request *request)
{
    const uint64_t every_signal = ~UINT64_C(0);
    uint64_t signal_mask;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &every_signal, &signal_mask, sizeof signal_mask);
    /* If the child changes its user, the kernel clears the dumpable flag, which we share. */
    const bool changes_identity = request->user >= 0 || request->group >= 0;
    const bool was_dumpable =
        changes_identity && syscall(SYS_prctl, PR_GET_DUMPABLE, 0, 0, 0, 0) == 1;

    const pid_t child = start_child(request, signal_mask);

    if (was_dumpable)
        syscall(SYS_prctl, PR_SET_DUMPABLE, 1, 0, 0, 0);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &signal_mask, NULL, sizeof signal_mask);
    return child;
}
