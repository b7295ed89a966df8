#include "stalls/activity.h"

#include <fcntl.h>
#include <sys/param.h>

#include "base/peek.h"
#include "base/settings.h"
#include "stacks/thread_dump.h"
#include "stalls/children.h"
#include "stalls/library_threads.h"
#include "stalls/own_thread.h"
#include "stalls/rules.h"
#include "stalls/sockets.h"

#define MAX_TASKS 1024
#define MS_PER_TICK 10
#define FEWEST_BUSY_TICKS 3
#define BUSY_SHARE 10 /* A tenth of a core. Heartbeats and timed waits use less. */
#define DATA_BYTES_PER_MS 64
#define FEWEST_DATA_BYTES (32 * 1024)

struct io {
    int64_t bytes, calls, storage_bytes;
};

static struct sample {
    int64_t time_ms, ticks, caller_ns, socket_bytes;
    struct io io;
    uint64_t left_out; /* a hash of the threads whose time is not counted */
    uint64_t gpu_syncs, position, resting_position;
    enum fg_wait_kind caller_wait;
    bool is_caller_running, is_caller_in_sleep, is_child_in_sleep, is_any_in_sleep;
    bool is_in_disk_wait; /* A large write or an fsync shows in no counter until it ends. */
} previous;

static void add_io(struct io *io, pid_t pid, pid_t thread, int sign)
{
    char counts[256];
    if (!fg_read_file(fg_proc_path(pid, thread, "io").text, counts, sizeof counts))
        return;
    io->bytes +=
        sign * (fg_labelled_number(counts, "rchar:") + fg_labelled_number(counts, "wchar:"));
    io->calls +=
        sign * (fg_labelled_number(counts, "syscr:") + fg_labelled_number(counts, "syscw:"));
    io->storage_bytes += sign * fg_labelled_number(counts, "read_bytes:"); /* through mmap too */
}

static struct fg_wait wait_of(pid_t pid, pid_t thread)
{
    struct fg_blocked blocked;
    return fg_blocked_read(pid, thread, &blocked) ? fg_wait_of(pid, &blocked) : FG_NO_WAIT;
}

static bool ends_soon(struct fg_wait wait)
{
    return wait.kind == FG_WAIT_SLEEP && wait.timeout_ms >= 0 &&
           wait.timeout_ms <= FG_LIMITS_FOR_WORK * fg_settings.stall_after_ms;
}

/* Libraries have helper threads that sleep in a loop for ever, as Lightning's observer does. */
static bool is_long(struct fg_wait sleep)
{
    return sleep.timeout_ms >= fg_settings.stall_after_ms * 3 / 4;
}

static void add_own_thread(struct sample *sample, const struct fg_waits *waits, pid_t thread)
{
    struct fg_task task;
    if (!fg_task_read(0, thread, &task))
        return;
    if (fg_is_own_thread(&task))
        add_io(&sample->io, 0, thread, -1);
    else
        sample->is_in_disk_wait |= task.state == 'D';
    if (fg_is_own_thread(&task) || fg_is_library_thread(thread) ||
        fg_waits_include(waits, thread)) {
        sample->ticks -= task.cpu_ticks;
        sample->left_out += fg_hash_number(FG_HASH_START, (uint64_t)thread);
        return;
    }
    const struct fg_wait wait = wait_of(0, thread);
    sample->is_any_in_sleep |= ends_soon(wait) && (thread == waits->caller || is_long(wait) ||
                                                   fg_thread_runs_users_code(thread));
    if (thread == waits->caller) {
        sample->is_caller_running = task.state == 'R';
        sample->is_caller_in_sleep = ends_soon(wait);
        sample->caller_wait = wait.kind;
    }
}

static void add_process(struct sample *sample, pid_t pid)
{
    struct fg_task task;
    if (fg_task_read(pid, 0, &task))
        sample->ticks += task.cpu_ticks + task.reaped_ticks;
    add_io(&sample->io, pid, 0, 1);
}

static void add_child_threads(struct sample *sample, pid_t child, pid_t *threads)
{
    const size_t count = fg_threads_list(child, threads, MAX_TASKS);
    fg_peek_redirect(fg_open(fg_proc_path(child, 0, "mem").text, O_RDONLY));
    for (size_t i = 0; i < count; i++) {
        struct fg_task task;
        sample->is_in_disk_wait |= fg_task_read(child, threads[i], &task) && task.state == 'D';
        const struct fg_wait wait = wait_of(child, threads[i]);
        const bool is_in_sleep = ends_soon(wait) && (threads[i] == child || is_long(wait));
        sample->is_any_in_sleep |= is_in_sleep;
        sample->is_child_in_sleep |= is_in_sleep && threads[i] == child;
    }
    fg_peek_close();
}

static struct sample take(struct fg_activity *activity, const struct fg_waits *waits)
{
    static pid_t processes[MAX_TASKS], threads[MAX_TASKS];
    struct sample sample = {.caller_ns = fg_thread_cpu_ns(waits->caller),
                            .gpu_syncs = fg_untracked_progress.gpu_syncs,
                            .position = waits->position};
    /* The process first: the watchdog's own reads must not be counted before they are taken off. */
    add_process(&sample, 0);
    add_own_thread(&sample, waits, fg_tid());
    const size_t thread_count = fg_threads_list(0, threads, MAX_TASKS);
    for (size_t i = 0; i < thread_count; i++) {
        if (threads[i] != fg_tid())
            add_own_thread(&sample, waits, threads[i]);
    }
    const size_t count = 1 + fg_children_list_unwatched(processes + 1, MAX_TASKS - 1,
                                                        &activity->has_watched_descendants);
    for (size_t i = 1; i < count; i++) {
        add_process(&sample, processes[i]);
        add_child_threads(&sample, processes[i], threads);
    }
    sample.socket_bytes = fg_sockets_moved_bytes(processes, count);
    return sample;
}

static bool has_moved_data(const struct sample *now)
{
    const int64_t bytes = now->io.bytes - previous.io.bytes;
    const bool is_bulk = bytes >= (now->io.calls - previous.io.calls) * FG_SMALLEST_DATA_PIECE;
    const int64_t most = MAX(MAX(is_bulk ? bytes : 0, now->socket_bytes),
                             now->io.storage_bytes - previous.io.storage_bytes);
    return most >= MAX(FEWEST_DATA_BYTES, DATA_BYTES_PER_MS * (now->time_ms - previous.time_ms));
}

static bool has_used_cpu(const struct sample *now)
{
    const int64_t least = (now->time_ms - previous.time_ms) / MS_PER_TICK / BUSY_SHARE;
    return now->left_out == previous.left_out &&
           now->ticks - previous.ticks >= MAX(least, FEWEST_BUSY_TICKS);
}

static void compare(struct fg_activity *activity, const struct sample *now)
{
    const bool has_caller_woken = now->caller_ns != previous.caller_ns;
    /* On a loaded host a busy thread gets little CPU, but it is runnable at every sample. */
    const bool is_running = now->is_caller_running && previous.is_caller_running;
    /* A pipe or a Unix socket may have no counter, but a transfer keeps waking the thread. */
    const bool is_trickling =
        has_caller_woken && (now->caller_wait == FG_WAIT_READ || now->caller_wait == FG_WAIT_WRITE);
    if (has_moved_data(now))
        activity->data_ms = now->time_ms;
    if (is_running && now->position && now->position == previous.position)
        activity->spinning_ms = now->time_ms;
    else if (is_running || has_used_cpu(now) || is_trickling ||
             now->gpu_syncs != previous.gpu_syncs ||
             (now->is_in_disk_wait && previous.is_in_disk_wait))
        activity->computing_ms = now->time_ms;
    const bool waits_for_child = now->caller_wait != FG_WAIT_NONE && now->is_child_in_sleep;
    if (!has_caller_woken && (now->is_caller_in_sleep || waits_for_child))
        activity->long_sleep_ms = now->time_ms;
    if (now->is_any_in_sleep)
        activity->sleep_ms = now->time_ms;
}

void fg_activity_sample(struct fg_activity *activity, const struct fg_waits *waits, int64_t now_ms,
                        bool is_first)
{
    struct sample now = take(activity, waits);
    now.time_ms = activity->sampled_ms = now_ms;
    /* A loop that polls is sometimes seen at another line, but seldom twice in a row. */
    now.resting_position =
        is_first || now.position == previous.position ? now.position : previous.resting_position;
    if (!is_first) {
        compare(activity, &now);
        if (now.resting_position != previous.resting_position)
            activity->moved_ms = now_ms;
    }
    previous = now;
}
