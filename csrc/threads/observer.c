#include "threads/observer.h"

#include "base/procfs.h"
#include "loader/target_process.h"
#include "output/enter.h"
#include "stacks/python/interpreter.h"
#include "threads/deadlock.h"

#define MAX_DESCENDANTS 4096
#define MAX_THREADS_OF_CHILD 256
#define MAX_WAITS 8192
/* A runtime that polls for its dead threads uses a little CPU. */
#define MAX_TICKS_IN_A_LOOK 12
/* A new wait can look just like an earlier one that had no cause. */
#define LOOKS_UNTIL_RECHECK 24

/* A thread of a forked child that was waiting at the last look. */
struct wait {
    pid_t pid, thread;
    struct fg_inheritance child; /* once it is reported */
    enum {
        NEW,
        CLEARED,
        SUSPECTED,
        REPORTED,
        MOVING /* A child that a signal is ending moves too, so one look is not enough. */
    } state;
    unsigned seen_at, examined_at; /* numbers of looks */
    uint64_t place, python_position;
    uintptr_t futex;
    int64_t cpu_ticks;
};

static struct {
    pid_t descendants[MAX_DESCENDANTS];
    size_t wait_count;
    struct wait waits[MAX_WAITS];
} *memory;

static unsigned look;
static fg_record_sink *record_sink;
static bool does_print;

static uint64_t place_of(const struct fg_blocked *blocked)
{
    return fg_hash_number(fg_hash_number(FG_HASH_START, blocked->stack_pointer),
                          blocked->next_instruction);
}

static struct wait *find_wait(pid_t thread)
{
    for (struct wait *wait = memory->waits; wait < memory->waits + memory->wait_count; wait++) {
        if (wait->thread == thread)
            return wait;
    }
    return NULL;
}

static bool has_computed(struct wait *wait)
{
    struct fg_task task;
    const int64_t before = wait->cpu_ticks;
    wait->cpu_ticks = fg_task_read(wait->pid, wait->thread, &task) ? task.cpu_ticks : before;
    return wait->cpu_ticks - before > MAX_TICKS_IN_A_LOOK;
}

static void report(struct wait *wait, const struct fg_trip *trip)
{
    wait->state = REPORTED;
    wait->child = *trip->child;
    if (!fg_deadlock_claim(trip->child))
        return;
    const struct fg_site_details *details = fg_trip_describe(trip);
    record_sink(fg_trip_record(trip, details));
    if (does_print)
        fg_trip_print(trip->problem, details);
}

static void examine(struct wait *wait)
{
    fg_python_open_target(wait->pid);
    const struct fg_trip *trip = fg_deadlock_find(wait->pid, wait->thread);
    const uint64_t position = trip ? fg_deadlock_position(wait->thread) : 0;
    const bool is_still = trip && !has_computed(wait) && position == wait->python_position;
    if (is_still && wait->state == SUSPECTED)
        report(wait, trip);
    else
        wait->state = trip ? SUSPECTED : CLEARED;
    wait->python_position = position;
    wait->examined_at = look;
    fg_target_close();
}

static void follow_reported(struct wait *wait, const struct fg_task *process)
{
    struct fg_blocked blocked;
    fg_python_open_target(wait->pid);
    const bool is_elsewhere =
        fg_blocked_read(wait->pid, wait->thread, &blocked) && place_of(&blocked) != wait->place;
    const bool has_moved = has_computed(wait) || !process->is_forked || is_elsewhere ||
                           fg_deadlock_position(wait->thread) != wait->python_position;
    fg_target_close();
    if (has_moved && wait->state == MOVING) {
        struct fg_text *record = fg_deadlock_withdraw(&wait->child);
        if (record)
            record_sink(record);
        return;
    }
    wait->state = has_moved ? MOVING : REPORTED;
    wait->seen_at = look;
}

static void look_at_thread(pid_t pid, pid_t thread)
{
    struct wait *wait = find_wait(thread);
    struct fg_blocked blocked;
    if ((wait && wait->state >= REPORTED) || !fg_blocked_read(pid, thread, &blocked) ||
        !fg_deadlock_is_possible(&blocked))
        return;
    if (!wait && memory->wait_count == MAX_WAITS)
        return;
    const uint64_t place = place_of(&blocked);
    const uintptr_t futex = blocked.call == SYS_futex ? blocked.arguments[0] : 0;
    if (!wait || wait->place != place || wait->futex != futex) {
        wait = wait ?: &memory->waits[memory->wait_count++];
        *wait = (struct wait){pid, thread, .place = place, .futex = futex};
    } else if (wait->state != CLEARED || look - wait->examined_at >= LOOKS_UNTIL_RECHECK) {
        examine(wait);
    }
    wait->seen_at = look;
}

static void look_at_process(pid_t pid)
{
    struct fg_task process;
    if (!fg_task_read(pid, 0, &process) || !process.is_forked || process.is_exiting)
        return;
    pid_t threads[MAX_THREADS_OF_CHILD] = {pid};
    const size_t count =
        process.thread_count == 1 ? 1 : fg_threads_list(pid, threads, FG_COUNT(threads));
    FG_SCOPED const struct fg_held held = fg_enter();
    for (size_t i = 0; i < count; i++)
        look_at_thread(pid, threads[i]);
}

/* Drops the waits that have ended. A reported one stands if its process has ended. */
static void follow_up(void)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    size_t kept = 0;
    for (struct wait *wait = memory->waits; wait < memory->waits + memory->wait_count; wait++) {
        struct fg_task process;
        if (wait->state >= REPORTED && wait->seen_at != look &&
            fg_task_read(wait->pid, 0, &process) && !process.is_exiting)
            follow_reported(wait, &process);
        if (wait->seen_at == look)
            memory->waits[kept++] = *wait;
    }
    memory->wait_count = kept;
}

void fg_deadlocks_look(fg_record_sink *sink, bool prints)
{
    memory = memory ?: fg_map(sizeof *memory);
    if (!memory)
        return;
    look++;
    record_sink = sink;
    does_print = prints;
    const struct fg_held held = fg_enter();
    const size_t count = fg_descendants_list(0, memory->descendants, MAX_DESCENDANTS);
    fg_unlock(&held);
    for (size_t i = 0; i < count; i++)
        look_at_process(memory->descendants[i]);
    follow_up();
}

bool fg_deadlocks_stand(void)
{
    for (size_t i = 0; memory && i < memory->wait_count; i++) {
        if (memory->waits[i].state == REPORTED)
            return true;
    }
    return false;
}
