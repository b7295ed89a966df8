#include "stalls/watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/process.h"
#include "base/procfs.h"
#include "base/seccomp.h"
#include "base/settings.h"
#include "hooks/lifecycle.h"
#include "hooks/python_hooks.h"
#include "loader/dynamic.h"
#include "output/message.h"
#include "stalls/children.h"
#include "stalls/control_files.h"
#include "stalls/detector.h"
#include "stalls/private_descriptors.h"

#define DEEPEST_ANCESTOR 32
/* glibc's own: setuid and its kin wait until every thread has taken it. */
#define SETXID_SIGNAL 33
#define YIELDS_BEFORE_SLEEPING 100
#define MOST_LOOKS_AT_EXITING_THREAD 20000

static struct {
    pid_t pid;    /* of the process that it serves; a child inherits all this, but not the thread */
    pid_t thread; /* a futex; 0 until it has set itself up */
    uintptr_t pthread;      /* 0 while it is not running */
    int must_leave;         /* a futex */
    pid_t main_thread_left; /* the pid, once it has */
    int64_t due_ms;
    struct fg_rank learnt; /* a world of 0 if no framework has said */
} dog;

void fg_watchdog_ask_launcher_to_abort(void)
{
    static const char request[] = "cmd=abort exitcode=124\n";
    const int socket = fg_private_launcher_socket();
    if (socket >= 0)
        fg_write(socket, request, sizeof request - 1);
}

/* A program may end by pthread_exit in main, and then lives for as long as any thread does. */
static bool is_last_thread(void)
{
    struct fg_task process;
    return fg_task_read(0, fg_pid(), &process) && process.state == 'Z' && process.thread_count <= 2;
}

static void name_thread(void)
{
    static const char name[] = "forkguard";
    const int fd = fg_open(fg_proc_path(0, fg_tid(), "comm").text, O_WRONLY);
    if (fd >= 0) {
        fg_write(fd, name, sizeof name - 1);
        fg_close(fd);
    }
}

static void tick(void)
{
    fg_private_descriptors_release_closed();
    dog.due_ms = fg_detector_tick() + fg_uptime_ms();
}

static void *keep_watch(void *unused)
{
    (void)unused;
    fg_private_descriptors_take(dog.main_thread_left == dog.pid);
    name_thread();
    __atomic_store_n(&dog.thread, fg_tid(), __ATOMIC_RELEASE);
    syscall(SYS_futex, &dog.thread, FUTEX_WAKE_PRIVATE, 1);
    do {
        const int64_t left_ms = dog.due_ms - fg_uptime_ms();
        const struct timespec pause = {left_ms / 1000, left_ms % 1000 * 1000000};
        if (left_ms > 0)
            syscall(SYS_futex, &dog.must_leave, FUTEX_WAIT_PRIVATE, 0, &pause);
        else if (is_last_thread())
            break;
        else
            tick();
    } while (!__atomic_load_n(&dog.must_leave, __ATOMIC_ACQUIRE));
    return NULL;
}

/* glibc makes threads by clone3 from 2.34, which also brought _Fork. */
static bool may_create_thread(void)
{
    fg_seccomp_probe();
    return fg_seccomp_allows(FG_CALL_CLONE3) || !fg_lookup("_Fork", false);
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
    const bool is_running =
        create && may_create_thread() && create(&dog.pthread, NULL, keep_watch, NULL) == 0;
    /* The job must not change its descriptors or its seccomp filter while the thread sets up. */
    if (is_running)
        syscall(SYS_futex, &dog.thread, FUTEX_WAIT_PRIVATE, 0, &(struct timespec){.tv_sec = 2});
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
        fg_detector_begin();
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

/* The kernel counts a thread for a little longer than libc does. */
static void await_thread_exit(void)
{
    const struct timespec pause = {.tv_nsec = 100000};
    for (int looks = 0;
         looks < MOST_LOOKS_AT_EXITING_THREAD && syscall(SYS_tgkill, dog.pid, dog.thread, 0) == 0;
         looks++) {
        if (looks < YIELDS_BEFORE_SLEEPING)
            syscall(SYS_sched_yield);
        else
            syscall(SYS_nanosleep, &pause, NULL);
    }
}

/* False if it is not running in this process. */
static bool dismiss(void)
{
    const uintptr_t pthread =
        dog.pid == fg_pid() ? __atomic_exchange_n(&dog.pthread, 0, __ATOMIC_ACQ_REL) : 0;
    if (!pthread)
        return false;
    const int caller_errno = errno;
    static int (*join)(uintptr_t pthread, void **result);
    join = join ?: (void *)fg_lookup("pthread_join", false);
    __atomic_store_n(&dog.must_leave, 1, __ATOMIC_RELEASE);
    syscall(SYS_futex, &dog.must_leave, FUTEX_WAKE_PRIVATE, 1);
    if (join)
        join(pthread, NULL);
    await_thread_exit();
    errno = caller_errno;
    return true;
}

void fg_watchdog_stop(void)
{
    dismiss();
    fg_watchdog_note_exit(0); /* Lest its silence be taken for a death. */
    dog.pid = 0;
}

bool fg_watchdog_step_aside(void)
{
    if (dog.pid != fg_pid())
        return false;
    const int caller_errno = errno;
    struct fg_task process; /* In another mount namespace, /proc may not show us. */
    const bool has_other_threads = fg_task_read(0, 0, &process) && process.thread_count != 2;
    errno = caller_errno;
    return !has_other_threads && dismiss();
}

void fg_watchdog_outlive_main_thread(void)
{
    const bool was_running = dismiss();
    dog.main_thread_left = fg_pid();
    if (was_running)
        launch();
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
    fg_detector_end(status);
    fg_unlock(held);
}
