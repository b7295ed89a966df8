#include "stalls/activity.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/procfs.h"
#include "base/settings.h"
#include "output/enter.h"
#include "stacks/thread_dump.h"
#include "stalls/rules.h"

#define MAX_TASKS 1024
#define BUSY_TICKS 5 /* A tenth of a core per window. Heartbeats and timed waits use less. */
#define BULK_BYTES (64 * 1024)
/* The kernel's encoding of a thread's CPUCLOCK_SCHED. */
#define THREAD_CPU_CLOCK(thread) ((clockid_t)(~(unsigned)(thread) << 3 | 6))

struct tasks {
    size_t count;
    pid_t ids[MAX_TASKS];
};
static struct tasks before_start, library_threads, scratch;

struct counters {
    int64_t own_ticks, children_ticks, moved_bytes, main_written, main_cpu_ns;
    bool is_in_disk_wait; /* A large write or an fsync shows in no counter until it ends. */
};

static struct {
    int64_t began_ms; /* 0: no window is open */
    struct counters first;
    uint64_t position;
    int samples, running_samples;
    bool has_moved;
} window;

static bool contains(const struct tasks *tasks, pid_t id)
{
    for (size_t i = 0; i < tasks->count; i++) {
        if (tasks->ids[i] == id)
            return true;
    }
    return false;
}

void fg_activity_before_start(void)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    before_start.count = fg_threads_list(0, before_start.ids, MAX_TASKS);
}

void fg_activity_after_start(void)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    scratch.count = fg_threads_list(0, scratch.ids, MAX_TASKS);
    for (size_t i = 0; i < scratch.count && library_threads.count < MAX_TASKS; i++) {
        if (!contains(&before_start, scratch.ids[i]))
            library_threads.ids[library_threads.count++] = scratch.ids[i];
    }
}

int64_t fg_main_thread_cpu_ns(void)
{
    struct timespec used = {0};
    syscall(SYS_clock_gettime, THREAD_CPU_CLOCK(fg_pid()), &used);
    return used.tv_sec * 1000000000 + used.tv_nsec;
}

/* All zeros if the task is gone. */
static struct fg_task read_task(pid_t pid, pid_t thread)
{
    struct fg_task task;
    return fg_task_read(pid, thread, &task) ? task : (struct fg_task){0};
}

static int64_t bytes_of(pid_t pid, pid_t thread, bool counts_reads)
{
    char counts[256];
    if (!fg_read_file(fg_proc_path(pid, thread, "io").text, counts, sizeof counts))
        return 0;
    return fg_labelled_number(counts, "wchar:") +
           (counts_reads ? fg_labelled_number(counts, "rchar:") : 0);
}

static struct counters read_counters(void)
{
    struct counters now = {
        .own_ticks = read_task(0, 0).cpu_ticks,
        .moved_bytes = bytes_of(0, 0, true),
        .main_written = bytes_of(0, fg_pid(), false),
        .main_cpu_ns = fg_main_thread_cpu_ns(),
    };
    scratch.count = fg_threads_list(0, scratch.ids, MAX_TASKS);
    for (const pid_t *thread = scratch.ids; thread < scratch.ids + scratch.count; thread++) {
        const struct fg_task task = read_task(0, *thread);
        now.is_in_disk_wait |= task.state == 'D';
        if (*thread == fg_tid() || contains(&library_threads, *thread)) {
            now.own_ticks -= task.cpu_ticks;
            now.moved_bytes -= bytes_of(0, *thread, true);
        }
    }
    scratch.count = fg_descendants_list(0, scratch.ids, MAX_TASKS);
    for (const pid_t *child = scratch.ids; child < scratch.ids + scratch.count; child++) {
        const struct fg_task task = read_task(*child, 0);
        now.is_in_disk_wait |= task.state == 'D';
        now.children_ticks += task.cpu_ticks;
        now.moved_bytes += bytes_of(*child, 0, true);
    }
    return now;
}

static bool is_short_sleep(const struct fg_thread_snapshot *snapshot)
{
    return snapshot->wait.kind == FG_WAIT_SLEEP && snapshot->wait.timeout_ms >= 0 &&
           snapshot->wait.timeout_ms <= fg_grace_period_ms(FG_SLEEPING, fg_settings.stall_after_ms);
}

static enum fg_activity classify(const struct fg_thread_snapshot *snapshot)
{
    const struct counters first = window.first, last = read_counters();
    /* On a loaded host a busy thread gets little CPU, but it is runnable at every sample. */
    const bool is_running = window.running_samples + 1 >= window.samples && window.running_samples;
    if (last.moved_bytes - first.moved_bytes >= BULK_BYTES)
        return FG_TRANSFERRING;
    if (last.children_ticks - first.children_ticks >= BUSY_TICKS ||
        last.main_written != first.main_written)
        return FG_COMPUTING;
    if (is_running)
        return window.has_moved || !window.position ? FG_COMPUTING : FG_SPINNING;
    if (last.own_ticks - first.own_ticks >= BUSY_TICKS ||
        (first.is_in_disk_wait && last.is_in_disk_wait))
        return FG_COMPUTING;
    const bool has_slept_throughout = last.main_cpu_ns == first.main_cpu_ns;
    /* /proc counts no bytes for send and recv, but a transfer keeps waking the thread. */
    if (!has_slept_throughout && snapshot &&
        (snapshot->wait.kind == FG_WAIT_READ || snapshot->wait.kind == FG_WAIT_WRITE))
        return FG_COMPUTING;
    return has_slept_throughout && snapshot && is_short_sleep(snapshot) ? FG_SLEEPING : FG_IDLE;
}

enum fg_activity fg_activity_sample(int64_t now_ms, int64_t last_call_ms)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    const struct fg_thread_snapshot *snapshot = fg_thread_snapshot_take(0, fg_pid(), false);
    const uint64_t position = snapshot ? snapshot->python_position : 0;
    if (!window.began_ms)
        window =
            (typeof(window)){.began_ms = now_ms, .first = read_counters(), .position = position};
    window.samples++;
    window.running_samples += read_task(0, fg_pid()).state == 'R';
    window.has_moved |= position != window.position;
    enum fg_activity activity = FG_STILL_MEASURING;
    if (now_ms - window.began_ms >= FG_ACTIVITY_WINDOW_MS) {
        activity = last_call_ms > window.began_ms ? FG_CALLING : classify(snapshot);
        window.began_ms = 0;
    }
    return activity;
}

void fg_activity_reset(void)
{
    window.began_ms = 0;
}

const char *fg_activity_name(enum fg_activity activity)
{
    static const char *const names[] = {
        [FG_IDLE] = "idle",
        [FG_SPINNING] = "spinning",
        [FG_SLEEPING] = "sleeping",
        [FG_COMPUTING] = "computing",
        [FG_TRANSFERRING] = "transferring",
        [FG_CALLING] = "calling",
    };
    return names[activity];
}
