#include "stalls/activity.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/procfs.h"
#include "base/settings.h"
#include "hooks/lifecycle.h"
#include "stacks/thread_dump.h"
#include "stalls/call_tracker.h"

#define MAX_TASKS 1024
#define BUSY_TICKS 5 /* A tenth of a core, over a window. Heartbeats and timed waits take less. */
#define BULK_BYTES (64 * 1024)
#define LIMITS_FOR_A_SPIN 3
#define LIMITS_FOR_WORK 10

struct tasks {
    size_t count;
    pid_t ids[MAX_TASKS];
};
static struct tasks before_start, servants, scratch;

struct counters {
    int64_t own_ticks, children_ticks, moved_bytes, main_written, main_nanoseconds;
    uint64_t calls;
    bool awaits_disk;
};

static struct {
    int64_t began_ms; /* 0: no window is open */
    struct counters first;
    uint64_t position;
    int samples, running_samples;
    bool has_moved;
} window;

static bool holds(const struct tasks *tasks, pid_t id)
{
    for (size_t i = 0; i < tasks->count; i++) {
        if (tasks->ids[i] == id)
            return true;
    }
    return false;
}

void fg_activity_before_start(void)
{
    const struct fg_held held = fg_enter();
    before_start.count = fg_threads_list(0, before_start.ids, MAX_TASKS);
    fg_unlock(held);
}

void fg_activity_after_start(void)
{
    const struct fg_held held = fg_enter();
    scratch.count = fg_threads_list(0, scratch.ids, MAX_TASKS);
    for (size_t i = 0; i < scratch.count && servants.count < MAX_TASKS; i++) {
        if (!holds(&before_start, scratch.ids[i]))
            servants.ids[servants.count++] = scratch.ids[i];
    }
    fg_unlock(held);
}

int64_t fg_main_thread_nanoseconds(void)
{
    struct timespec used = {0};
    syscall(SYS_clock_gettime, (clockid_t)(~(unsigned)fg_pid() << 3 | 6), &used);
    return used.tv_sec * 1000000000 + used.tv_nsec;
}

static int64_t ticks_of(pid_t pid, pid_t thread)
{
    struct fg_task task;
    return fg_task_read(pid, thread, &task) ? task.cpu_ticks : 0;
}

/* One large write, or an fsync, shows in no counter until it is over. */
static bool awaits_disk(pid_t pid, pid_t thread)
{
    struct fg_task task;
    return fg_task_read(pid, thread, &task) && task.state == 'D';
}

static int64_t bytes_of(pid_t pid, pid_t thread, bool counts_reads)
{
    char counts[256];
    if (!fg_read_file(fg_proc_path(pid, thread, "io").text, counts, sizeof counts))
        return 0;
    return fg_labelled_number(counts, "wchar:") +
           (counts_reads ? fg_labelled_number(counts, "rchar:") : 0);
}

static struct counters count(void)
{
    struct counters now = {
        .own_ticks = ticks_of(0, 0) - ticks_of(0, fg_tid()),
        .moved_bytes = bytes_of(0, 0, true) - bytes_of(0, fg_tid(), true),
        .main_written = bytes_of(0, fg_pid(), false),
        .main_nanoseconds = fg_main_thread_nanoseconds(),
        .calls = fg_calls_total(),
    };
    for (size_t i = 0; i < servants.count; i++) {
        now.own_ticks -= ticks_of(0, servants.ids[i]);
        now.moved_bytes -= bytes_of(0, servants.ids[i], true);
    }
    scratch.count = fg_threads_list(0, scratch.ids, MAX_TASKS);
    for (size_t i = 0; i < scratch.count; i++)
        now.awaits_disk |= awaits_disk(0, scratch.ids[i]);
    scratch.count = fg_descendants_list(0, scratch.ids, MAX_TASKS);
    for (size_t i = 0; i < scratch.count; i++) {
        now.children_ticks += ticks_of(scratch.ids[i], 0);
        now.awaits_disk |= awaits_disk(scratch.ids[i], 0);
        now.moved_bytes += bytes_of(scratch.ids[i], 0, true);
    }
    return now;
}

static bool is_short_sleep(const struct fg_glance *glance)
{
    return glance->wait.kind == FG_WAIT_SLEEP && glance->wait.timeout_ms >= 0 &&
           glance->wait.timeout_ms <= fg_activity_patience_ms(FG_SLEEPING);
}

static enum fg_activity judge(const struct fg_glance *glance)
{
    const struct counters first = window.first, last = count();
    /* On a crowded host a busy thread gets little CPU, but it is ready to run at every look. */
    const bool is_running = window.running_samples + 1 >= window.samples && window.running_samples;
    if (last.calls != first.calls)
        return FG_CALLING;
    if (last.moved_bytes - first.moved_bytes >= BULK_BYTES)
        return FG_TRANSFERRING;
    if (last.children_ticks - first.children_ticks >= BUSY_TICKS ||
        last.main_written != first.main_written)
        return FG_COMPUTING;
    if (is_running)
        return window.has_moved || !window.position ? FG_COMPUTING : FG_SPINNING;
    if (last.own_ticks - first.own_ticks >= BUSY_TICKS || (first.awaits_disk && last.awaits_disk))
        return FG_COMPUTING;
    const bool is_unwoken = last.main_nanoseconds == first.main_nanoseconds;
    /* The kernel counts no bytes for send and recv, but they wake whoever makes headway. */
    if (!is_unwoken && glance &&
        (glance->wait.kind == FG_WAIT_READ || glance->wait.kind == FG_WAIT_WRITE))
        return FG_COMPUTING;
    return is_unwoken && glance && is_short_sleep(glance) ? FG_SLEEPING : FG_IDLE;
}

enum fg_activity fg_activity_sample(int64_t now_ms)
{
    const struct fg_held held = fg_enter();
    const struct fg_glance *glance = fg_glance_at(0, fg_pid(), false);
    const uint64_t position = glance ? glance->python_position : 0;
    if (!window.began_ms)
        window = (typeof(window)){.began_ms = now_ms, .first = count(), .position = position};
    struct fg_task main;
    window.samples++;
    window.running_samples += fg_task_read(0, fg_pid(), &main) && main.state == 'R';
    window.has_moved |= position != window.position;
    enum fg_activity activity = FG_STILL_MEASURING;
    if (now_ms - window.began_ms >= FG_ACTIVITY_WINDOW_MS) {
        activity = judge(glance);
        window.began_ms = 0;
    }
    fg_unlock(held);
    return activity;
}

void fg_activity_restart(void)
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

int64_t fg_activity_patience_ms(enum fg_activity activity)
{
    if (activity >= FG_TRANSFERRING)
        return INT64_MAX;
    const int limits = activity > FG_SPINNING ? LIMITS_FOR_WORK : LIMITS_FOR_A_SPIN;
    return activity <= FG_IDLE ? 0 : limits * fg_settings.stall_after_ms;
}
