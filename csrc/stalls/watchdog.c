#include "stalls/watchdog.h"

#include <errno.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "loader/hidden_handlers.h"
#include "output/enter.h"
#include "output/message.h"
#include "output/on_finding.h"
#include "stalls/control_files.h"
#include "stalls/deadlock_watch.h"
#include "stalls/detector.h"
#include "stalls/host_cache.h"
#include "stalls/own_thread.h"
#include "stalls/private_descriptors.h"
#include "stalls/report.h"

#define STALLED_STATUS 124 /* as timeout(1) */
#define MAX_ANCESTORS 32
#define LONGEST_STOP_DELAY_MS 800 /* Open MPI sends SIGKILL a second after SIGTERM. */
#define YIELDS_BEFORE_SLEEPING 100
#define MAX_EXIT_CHECKS 20000

static struct {
    pid_t pid;    /* of the watched process; a child inherits this struct, but not the thread */
    pid_t thread; /* a futex; 0 until the thread has set itself up */
    uintptr_t pthread; /* 0 while the thread is not running */
    int wakes;         /* a futex, raised for each of the next two */
    bool must_exit;
    pid_t stopped_thread; /* a futex: the thread that is handling SIGTERM, until we have dumped */
    bool must_stay;       /* That thread is then held for the rest of LONGEST_STOP_DELAY_MS. */
    struct fg_known_caller handler;
    pid_t main_thread_exited; /* the pid, once the main thread has called pthread_exit */
    int64_t due_ms;
    struct fg_rank framework_rank; /* a world size of 0 if no framework has set it */
    struct fg_detector detector;
} watchdog;

void fg_watchdog_exit_rank(void)
{
    static pid_t descendants[1024];
    fg_on_finding_await_own();
    const size_t count = fg_descendants_list(0, descendants, FG_COUNT(descendants));
    for (size_t i = 0; i < count; i++)
        syscall(SYS_kill, descendants[i], SIGKILL);
    /* If a rank only exits, MPICH's launcher leaves the ranks on other hosts running. */
    static const char abort_request[] = "cmd=abort exitcode=124\n";
    const int launcher = fg_private_launcher_socket();
    if (launcher >= 0 && !fg_registry_is_complete())
        fg_write(launcher, abort_request, sizeof abort_request - 1);
    fg_host_cache_unlink();
    syscall(SYS_exit_group, STALLED_STATUS);
}

/* After pthread_exit in main, the process lives until its last thread exits. */
static bool is_last_thread(void)
{
    struct fg_task process;
    return fg_task_read(0, fg_pid(), &process) && process.state == 'Z' && process.thread_count <= 2;
}

static void tick(void)
{
    fg_private_descriptors_release_closed();
    fg_deadlock_watch_tick();
    FG_SCOPED const struct fg_held held = fg_enter();
    fg_detector_tick(&watchdog.detector);
    watchdog.due_ms = fg_uptime_ms() + FG_TICK_MS;
}

static void dump_for_stop(void)
{
    const struct fg_held held = fg_enter();
    fg_known_caller = watchdog.handler;
    watchdog.must_stay = fg_detector_stop(&watchdog.detector);
    fg_known_caller.thread = 0;
    fg_host_cache_unlink();
    fg_unlock(&held);
    __atomic_store_n(&watchdog.stopped_thread, 0, __ATOMIC_RELEASE);
    syscall(SYS_futex, &watchdog.stopped_thread, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

static void wake(void)
{
    __atomic_add_fetch(&watchdog.wakes, 1, __ATOMIC_RELEASE);
    syscall(SYS_futex, &watchdog.wakes, FUTEX_WAKE_PRIVATE, 1);
}

static void *run_thread(void *unused)
{
    (void)unused;
    fg_private_descriptors_take(watchdog.main_thread_exited == watchdog.pid);
    fg_own_thread_set_name();
    __atomic_store_n(&watchdog.thread, fg_tid(), __ATOMIC_RELEASE);
    syscall(SYS_futex, &watchdog.thread, FUTEX_WAKE_PRIVATE, 1);
    for (;;) {
        const int wakes = __atomic_load_n(&watchdog.wakes, __ATOMIC_ACQUIRE);
        const int64_t left_ms = watchdog.due_ms - fg_uptime_ms();
        const struct timespec pause = {left_ms / 1000, left_ms % 1000 * 1000000};
        if (watchdog.stopped_thread)
            dump_for_stop();
        else if (watchdog.must_exit || (left_ms <= 0 && is_last_thread()))
            return NULL;
        else if (left_ms > 0)
            syscall(SYS_futex, &watchdog.wakes, FUTEX_WAIT_PRIVATE, wakes, &pause);
        else
            tick();
    }
}

static void create_thread(void)
{
    const int caller_errno = errno;
    watchdog.must_exit = false;
    watchdog.thread = 0;
    /* The job must not change its descriptors or its seccomp filter while the thread sets up. */
    if (fg_own_thread_create(&watchdog.pthread, run_thread)) {
        const int64_t deadline_ms = fg_uptime_ms() + 2000;
        while (!__atomic_load_n(&watchdog.thread, __ATOMIC_ACQUIRE) && fg_uptime_ms() < deadline_ms)
            syscall(SYS_futex, &watchdog.thread, FUTEX_WAIT_PRIVATE, 0,
                    &(struct timespec){.tv_sec = 2});
    } else {
        FG_SCOPED const struct fg_held held = fg_enter();
        fg_message_line("cannot start a thread, so this process is not watched for stalls");
    }
    errno = caller_errno;
}

/* gloo aborts a rank whose call does not match, so its log is written then too. */
static void on_signal(int number, const siginfo_t *info)
{
    (void)info;
    if (watchdog.pid != fg_pid() || !watchdog.pthread || fg_lock_is_held_here())
        return;
    if (number == SIGABRT) {
        FG_SCOPED const struct fg_held held = fg_enter();
        fg_report_calls();
        return;
    }
    const pid_t thread = fg_tid();
    const int64_t deadline_ms = fg_uptime_ms() + LONGEST_STOP_DELAY_MS;
    watchdog.handler = (struct fg_known_caller){thread, FG_CALLER.address, FG_CALLER.frame};
    __atomic_store_n(&watchdog.stopped_thread, thread, __ATOMIC_RELEASE);
    wake();
    for (int64_t left_ms; (left_ms = deadline_ms - fg_uptime_ms()) > 0;) {
        const pid_t stopped = __atomic_load_n(&watchdog.stopped_thread, __ATOMIC_ACQUIRE);
        if (stopped != thread && !watchdog.must_stay)
            return;
        syscall(SYS_futex, &watchdog.stopped_thread, FUTEX_WAIT_PRIVATE, stopped,
                &(struct timespec){.tv_nsec = left_ms * 1000000});
    }
}

static void record_exit(int status, void *unused)
{
    (void)unused;
    fg_watchdog_note_exit(status);
}

static bool is_ancestor(pid_t pid)
{
    struct fg_task task = {.parent = fg_pid()};
    for (int depth = 0; pid > 0 && depth < MAX_ANCESTORS; depth++) {
        if (!fg_task_read(task.parent, 0, &task) || task.parent <= 0)
            return false;
        if (task.parent == pid)
            return true;
    }
    return false;
}

/* Returns false if this process needs no new thread. Hold the lock. */
static bool set_up(bool is_lead)
{
    if (watchdog.pid == fg_process.pid) /* Another thread of the job got here first. */
        return false;
    fg_control_files_create();
    if (!is_lead && is_ancestor(fg_registry_pid(fg_watchdog_rank().rank)))
        return false;
    watchdog.pid = fg_process.pid;
    watchdog.due_ms = fg_uptime_ms() + 100; /* Most short programs exit before the first tick. */
    fg_registry_add(fg_watchdog_rank().rank);
    fg_detector_begin(&watchdog.detector);
    return true;
}

void fg_watchdog_start_with_program(bool is_lead)
{
    if (!fg_settings.is_watched || !fg_settings.is_enabled || watchdog.pid == fg_pid())
        return;
    const struct fg_held held = fg_enter();
    const bool needs_thread = set_up(is_lead);
    fg_unlock(&held);
    if (!needs_thread)
        return;
    static bool has_exit_handler;
    if (!has_exit_handler)
        has_exit_handler = on_exit(record_exit, NULL) == 0;
    create_thread();
    if (fg_settings.stall_after_ms && watchdog.pthread) {
        fg_hidden_handler_add(SIGTERM, on_signal);
        fg_hidden_handler_add(SIGABRT, on_signal);
    }
}

void fg_watchdog_start(void)
{
    fg_watchdog_start_with_program(true);
}

/* The kernel still counts a thread for a moment after pthread_join has returned. */
static void await_thread_exit(void)
{
    const struct timespec pause = {.tv_nsec = 100000};
    for (int checks = 0;
         checks < MAX_EXIT_CHECKS && syscall(SYS_tgkill, watchdog.pid, watchdog.thread, 0) == 0;
         checks++) {
        if (checks < YIELDS_BEFORE_SLEEPING)
            syscall(SYS_sched_yield);
        else
            syscall(SYS_nanosleep, &pause, NULL);
    }
}

/* Returns false if the thread is not running in this process. */
static bool join_thread(void)
{
    const uintptr_t pthread =
        watchdog.pid == fg_pid() ? __atomic_exchange_n(&watchdog.pthread, 0, __ATOMIC_ACQ_REL) : 0;
    if (!pthread)
        return false;
    const int caller_errno = errno;
    watchdog.must_exit = true;
    wake();
    fg_own_thread_join(pthread);
    await_thread_exit();
    errno = caller_errno;
    return true;
}

void fg_watchdog_stop(void)
{
    join_thread();
    fg_watchdog_note_exit(0); /* Otherwise the rank would be reported as dead. */
    watchdog.pid = 0;
}

bool fg_watchdog_pause(void)
{
    if (watchdog.pid != fg_pid())
        return false;
    const int caller_errno = errno;
    struct fg_task process; /* In another mount namespace, /proc may not list this process. */
    const bool has_other_threads = fg_task_read(0, 0, &process) && process.thread_count != 2;
    errno = caller_errno;
    return !has_other_threads && join_thread();
}

void fg_watchdog_on_main_thread_exit(void)
{
    const bool was_running = join_thread();
    watchdog.main_thread_exited = fg_pid();
    if (was_running)
        create_thread();
}

void fg_watchdog_resume(void)
{
    if (watchdog.pid == fg_pid())
        create_thread();
}

void fg_watchdog_set_rank(int rank, int world_size)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    const struct fg_rank before = fg_watchdog_rank();
    /* Keep the larger world: a second framework may number only a part of the job. */
    if (world_size > watchdog.framework_rank.world_size || watchdog.pid != fg_process.pid)
        fg_process.place = watchdog.framework_rank = (struct fg_rank){rank, world_size};
    fg_process.is_place_from_framework = true;
    if (watchdog.pid == fg_process.pid && fg_watchdog_rank().rank != before.rank) {
        fg_registry_add(rank);
        fg_report_start();
    }
}

void fg_watchdog_forget_world(int world_size)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    if (watchdog.framework_rank.world_size == world_size)
        watchdog.framework_rank.world_size = 0;
}

void fg_watchdog_set_rank_if_unknown(int rank, int world_size)
{
    if (fg_process.place.rank < 0 && rank >= 0)
        fg_watchdog_set_rank(rank, world_size);
}

struct fg_rank fg_watchdog_rank(void)
{
    return watchdog.framework_rank.world_size ? watchdog.framework_rank : fg_process.place;
}

FG_RUN_BY_CHILD void fg_watchdog_note_exit(int status)
{
    /* The setting first: a child takes a page fault to read a variable that was never written. */
    if (!fg_settings.is_watched || watchdog.pid != fg_pid() || fg_lock_is_held_here())
        return;
    FG_SCOPED const struct fg_held held = fg_enter();
    fg_detector_end(&watchdog.detector, status);
    if (fg_calls_have_started() || fg_registry_pid(fg_watchdog_rank().rank) == held.pid)
        fg_host_cache_unlink();
}
