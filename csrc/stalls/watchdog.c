#include "watchdog.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "bell.h"
#include "children.h"
#include "dynamic.h"
#include "lifecycle.h"
#include "message.h"
#include "process.h"
#include "procfs.h"
#include "python_hooks.h"
#include "settings.h"
#include "vigil.h"

#define CLOSE_RANGE_CALL 436
#define CLOSE_RANGE_UNSHARING 2
#define DEEPEST_ANCESTOR 32
#define SETXID_SIGNAL                                                                              \
    33 /* glibc's own: setuid and its kin wait until every thread has taken it                     \
        */

static struct {
    pid_t pid; /* of the process that it serves; a child inherits all this, but not the thread */
    pid_t thread;
    uintptr_t pthread; /* 0 while it is not running */
    int must_leave;    /* a futex */
    int launcher_fd;   /* or 0 */
    int64_t due_ms;
    struct fg_rank learnt; /* a world of 0 if no framework has said */
} dog;

/* MPICH's line to its launcher, if we may need it; else the last of the standard streams. */
static int highest_kept_descriptor(void)
{
    const char *value = fg_settings.kills_on_stall ? fg_getenv("PMI_FD") : NULL;
    const int64_t fd = value ? fg_parse_number(value, NULL) : -1;
    struct stat status;
    const bool is_open = fd > STDERR_FILENO && fd < FD_SETSIZE && fg_fstat((int)fd, &status);
    return is_open && S_ISSOCK(status.st_mode) ? (int)fd : STDERR_FILENO;
}

/* The job may close any descriptor, or count on getting the lowest free one. */
static void take_own_descriptors(void)
{
    const int kept = highest_kept_descriptor();
    if (syscall(CLOSE_RANGE_CALL, kept + 1, UINT_MAX, CLOSE_RANGE_UNSHARING) != 0) {
        if (syscall(SYS_unshare, CLONE_FILES) != 0)
            return;
        for (int fd = kept + 1; fd < FD_SETSIZE; fd++)
            fg_close(fd);
    }
    /* Output stays: if we are the last thread, exit flushes the job's buffers through us. */
    fg_close(STDIN_FILENO);
    for (int fd = STDERR_FILENO + 1; fd < kept; fd++)
        fg_close(fd);
    dog.launcher_fd = kept > STDERR_FILENO ? kept : 0;
}

void fg_watchdog_ask_launcher_to_abort(void)
{
    static const char request[] = "cmd=abort exitcode=124\n";
    if (dog.launcher_fd)
        fg_write(dog.launcher_fd, request, sizeof request - 1);
}

/* A program may end by pthread_exit in main, and then lives for as long as any thread does. */
static bool is_last_thread(void)
{
    struct fg_task process;
    return fg_task_read(0, fg_pid(), &process) && process.state == 'Z' && process.thread_count <= 2;
}

static void *keep_watch(void *unused)
{
    (void)unused;
    __atomic_store_n(&dog.thread, fg_tid(), __ATOMIC_RELEASE);
    syscall(SYS_prctl, PR_SET_NAME, "forkguard", 0, 0, 0);
    take_own_descriptors();
    do {
        const int64_t left_ms = dog.due_ms - fg_uptime_ms();
        const struct timespec pause = {left_ms / 1000, left_ms % 1000 * 1000000};
        if (left_ms > 0)
            syscall(SYS_futex, &dog.must_leave, FUTEX_WAIT_PRIVATE, 0, &pause);
        else if (is_last_thread())
            break;
        else
            dog.due_ms = fg_vigil_tick() + fg_uptime_ms();
    } while (!__atomic_load_n(&dog.must_leave, __ATOMIC_ACQUIRE));
    return NULL;
}

/* Looked up, not linked: it moved from libpthread to libc, under a new symbol version. */
static void launch(void)
{
    const int caller_errno = errno;
    static int (*create)(uintptr_t *pthread, void *attributes, void *(*run)(void *),
                         void *argument);
    create = create ?: (void *)fg_lookup("pthread_create", false);
    dog.must_leave = dog.thread = 0;
    const uint64_t jobs_signals = ~(UINT64_C(1) << (SETXID_SIGNAL - 1));
    uint64_t jobs_mask;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &jobs_signals, &jobs_mask, sizeof jobs_mask);
    const bool is_running = create && create(&dog.pthread, NULL, keep_watch, NULL) == 0;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &jobs_mask, NULL, sizeof jobs_mask);
    if (!is_running) {
        dog.pthread = 0;
        const struct fg_held held = fg_enter();
        fg_message_line("cannot start a thread, so this process is not watched for stalls");
        fg_unlock(held);
    }
    errno = caller_errno;
}

static void note_exit(int status, void *unused)
{
    (void)unused;
    fg_watchdog_note_exit(status);
}

void fg_watchdog_start(void)
{
    if (!fg_settings.is_watched || !fg_settings.is_enabled || dog.pid == fg_pid())
        return;
    const struct fg_held held = fg_enter();
    const bool is_first = dog.pid != fg_process.pid;
    if (is_first) {
        dog.pid = fg_process.pid;
        dog.due_ms = fg_uptime_ms() + 100; /* Most short programs never see a tick. */
        fg_bell_prepare();
        fg_roll_sign(fg_watchdog_rank().rank);
        fg_children_watch();
        fg_python_hooks_install();
        fg_vigil_begin();
    }
    fg_unlock(held);
    if (!is_first)
        return;
    static bool is_exit_noted;
    if (!is_exit_noted)
        is_exit_noted = on_exit(note_exit, NULL) == 0;
    launch();
}

static bool is_watched_from_above(void)
{
    const struct fg_held held = fg_enter();
    fg_bell_prepare();
    const pid_t signer = fg_roll_signer(fg_watchdog_rank().rank);
    fg_unlock(held);
    struct fg_task task = {.parent = fg_pid()};
    for (int depth = 0; signer > 0 && depth < DEEPEST_ANCESTOR; depth++) {
        if (!fg_task_read(task.parent, 0, &task) || task.parent <= 0)
            return false;
        if (task.parent == signer)
            return true;
    }
    return false;
}

void fg_watchdog_start_with_program(bool is_lead)
{
    if (is_lead || !is_watched_from_above())
        fg_watchdog_start();
}

static bool is_running_here(void)
{
    return dog.pthread && dog.pid == fg_pid();
}

static void dismiss(void)
{
    const int caller_errno = errno;
    int (*join)(uintptr_t pthread, void **result) = (void *)fg_lookup("pthread_join", false);
    __atomic_store_n(&dog.must_leave, 1, __ATOMIC_RELEASE);
    syscall(SYS_futex, &dog.must_leave, FUTEX_WAKE_PRIVATE, 1);
    if (join)
        join(dog.pthread, NULL);
    dog.pthread = 0;
    /* The kernel counts a thread for a little longer than libc does. */
    for (int tries = 0; tries < 10000 && syscall(SYS_tgkill, dog.pid, dog.thread, 0) == 0; tries++)
        syscall(SYS_sched_yield);
    errno = caller_errno;
}

void fg_watchdog_stop(void)
{
    if (is_running_here())
        dismiss();
    fg_watchdog_note_exit(0); /* Lest its silence be taken for a death. */
    dog.pid = 0;
}

bool fg_watchdog_step_aside(void)
{
    struct fg_task process;
    if (!is_running_here() || !fg_task_read(0, 0, &process) || process.thread_count != 2)
        return false;
    dismiss();
    return true;
}

void fg_watchdog_come_back(void)
{
    if (dog.pid == fg_pid())
        launch();
}

void fg_watchdog_learn_rank(int rank, int world_size)
{
    const struct fg_held held = fg_enter();
    const struct fg_rank before = fg_watchdog_rank();
    /* A second framework may number a part of the job in its own way. */
    if (world_size > dog.learnt.world_size || dog.pid != fg_process.pid)
        fg_process.place = dog.learnt = (struct fg_rank){rank, world_size};
    if (dog.pid == fg_process.pid && fg_watchdog_rank().rank != before.rank)
        fg_roll_sign(rank);
    fg_unlock(held);
}

struct fg_rank fg_watchdog_rank(void)
{
    return dog.learnt.world_size ? dog.learnt : fg_process.place;
}

FG_RUN_BY_CHILD void fg_watchdog_note_exit(int status)
{
    if (!dog.pid || dog.pid != fg_pid() || fg_lock_is_held_here())
        return;
    const struct fg_held held = fg_enter();
    fg_vigil_end(status);
    fg_unlock(held);
}
