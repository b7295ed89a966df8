#include "threads/census.h"

#include <string.h>
#include <time.h>

#include "base/process.h"
#include "base/procfs.h"
#include "loader/dynamic.h"
#include "stacks/memory.h"
#include "stacks/native/unwinder.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/threads.h"
#include "stacks/waits.h"
#include "threads/locks.h"
#include "threads/runtimes.h"

#define MAX_ATTEMPTS 3
#define MAX_PAUSES 20
#define MAX_WRITTEN 32
#define LINKS_OF_ONE_THREAD 3 /* /proc/self/task has two links, and one for each thread. */

static struct fg_census census;

/* What the census was taken from. */
static struct occasion {
    uintptr_t newest_python_thread;
    uint64_t task_links;
    unsigned generation;
    pid_t thread;
} last;

static struct python_thread {
    uintptr_t state, pthread;
} *python_threads;
static size_t python_thread_count;

static int pauses_left;
static bool is_incomplete; /* A later census may learn more. */

#define EACH_THREAD(thread)                                                                        \
    for (struct fg_thread *thread = fg_threads->threads;                                           \
         thread < fg_threads->threads + fg_threads->thread_count; thread++)

static void list_python_threads(void)
{
    python_threads = python_threads ?: fg_map(FG_MAX_THREADS * sizeof *python_threads);
    python_thread_count = 0;
    for (uintptr_t state = fg_python_first_thread();
         state && python_threads && python_thread_count < FG_MAX_THREADS;
         state = fg_python_next_thread(state))
        python_threads[python_thread_count++] =
            (struct python_thread){state, fg_word_at(state + fg_python.layout->thread_id, false)};
}

static uintptr_t python_state_of(uintptr_t pthread)
{
    for (size_t i = 0; i < python_thread_count; i++) {
        if (python_threads[i].pthread == pthread)
            return python_threads[i].state;
    }
    return 0;
}

/* A native thread has a state too while it calls into Python, but then it has no frames for long.
 */
static uintptr_t python_pthread_of(pid_t id)
{
    for (size_t i = 0; i < python_thread_count; i++) {
        if (fg_python_thread_id(python_threads[i].state) == id &&
            fg_python_walk(python_threads[i].state).next)
            return python_threads[i].pthread;
    }
    return 0;
}

/* A pool's threads spin for a moment before they sleep, and only a sleeping one can be unwound. */
static bool wait_until_blocked(pid_t id, struct fg_blocked *blocked)
{
    const struct timespec pause = {.tv_nsec = 1000000};
    while (!fg_blocked_read(0, id, blocked)) {
        if (pauses_left-- <= 0)
            return false;
        syscall(SYS_nanosleep, &pause, NULL);
    }
    return true;
}

/* The owner of a thread that we did not see start is the library of its outermost frame. */
static uint16_t find_native_start(pid_t id, const char *name)
{
    static struct fg_trace trace;
    static struct fg_native_stack stack;
    struct fg_blocked blocked;
    if (!wait_until_blocked(id, &blocked))
        return 0;
    const struct fg_registers registers =
        fg_registers_at(blocked.stack_pointer, blocked.next_instruction);
    fg_unwind(&registers, NULL, &trace);
    fg_native_resolve(trace.addresses, trace.depth, &stack);
    size_t outer = stack.depth;
    while (outer > 1 && fg_is_language_library(&stack.frames[outer - 1].object))
        outer--;
    return outer ? fg_start_unseen(&stack.frames[outer - 1].object, name, id == fg_process.pid) : 0;
}

static bool is_listed(pid_t id)
{
    EACH_THREAD(thread)
    {
        /* One that has just ended by our count may still be among the kernel's. */
        if (thread->process == fg_process.pid && thread->id == id)
            return true;
    }
    return false;
}

/* For threads from before install(), and those that libc or a private pthread_create started. */
static bool adopt_if_new(int id, void *unused)
{
    (void)unused;
    struct fg_task task;
    if (id == fg_own_thread_id() || is_listed(id) || !fg_task_read(0, id, &task) ||
        task.is_exiting || strcmp(task.name, FG_WATCHDOG_NAME) == 0)
        return true;
    const uintptr_t pthread = python_pthread_of(id);
    if (pthread)
        fg_locks_track_holders();
    struct fg_thread *thread =
        fg_thread_claim(pthread ? fg_start_unseen(NULL, "", id == fg_process.pid)
                                : find_native_start(id, task.name));
    if (thread) {
        thread->id = id;
        thread->pthread = pthread;
        fg_thread_set_state(thread, FG_THREAD_LIVE);
    }
    return thread;
}

/* Python's join returns before the thread has exited, so Python's own list decides. */
static void update_python_thread(struct fg_thread *thread)
{
    const uintptr_t state = python_state_of(thread->pthread);
    if (!state) {
        thread->is_exempt = true;
    } else if (thread->attempts < MAX_ATTEMPTS && !fg_threads->starts[thread->start].is_main) {
        const uint16_t start = fg_start_with_target(thread->start, state);
        thread->start = start ?: thread->start;
        thread->attempts = start ? MAX_ATTEMPTS : thread->attempts + 1;
        is_incomplete |= !start;
    }
}

static void update_adopted_thread(struct fg_thread *thread)
{
    struct fg_task task;
    if (!fg_task_read(0, thread->id, &task) || task.is_exiting) {
        thread->id = 0;
        fg_thread_set_state(thread, FG_THREAD_ENDED);
    } else if (!thread->start && thread->attempts++ < MAX_ATTEMPTS) {
        thread->start = find_native_start(thread->id, task.name);
        is_incomplete |= !thread->start;
    }
}

static void update(struct fg_thread *thread)
{
    if (thread->process != fg_process.pid) {
        if (thread->is_exempt) /* It is this process's first thread now, or it has ended. */
            fg_thread_set_state(thread, FG_THREAD_ENDED);
        return;
    }
    thread->is_exempt = thread->id == fg_own_thread_id();
    if (!thread->routine)
        update_adopted_thread(thread);
    if (thread->id && fg_threads->starts[thread->start].is_python && python_thread_count)
        update_python_thread(thread);
}

static bool is_any_starting(void)
{
    EACH_THREAD(thread)
    {
        if (thread->state != FG_THREAD_ENDED && thread->process == fg_process.pid && !thread->id)
            return true;
    }
    return false;
}

static void recount(void)
{
    pauses_left = MAX_PAUSES;
    list_python_threads();
    /* Until a new thread has noted its id, it would be taken for one that we did not see start. */
    is_incomplete = is_any_starting();
    if (!is_incomplete)
        fg_each_numbered_entry("/proc/self/task", adopt_if_new, NULL);

    census = (struct fg_census){.is_armed = fg_threads->threadless_start};
    EACH_THREAD(thread)
    {
        if (__atomic_load_n(&thread->state, __ATOMIC_ACQUIRE) == FG_THREAD_LIVE)
            update(thread);
        const struct fg_start *start = &fg_threads->starts[thread->start];
        if (thread->state == FG_THREAD_LIVE && !thread->is_exempt && fg_start_arms(start)) {
            census.counts[thread->start]++;
            census.is_armed = true;
            census.has_native_threads |= !start->is_python && thread->process == fg_process.pid;
        }
    }
}

/* glibc has known this since 2.32, which spares most forks a look at /proc. */
static bool has_never_had_threads(void)
{
    static const char unknown, *is_single;
    if (!is_single) /* A needless write would cost a page copy after each fork. */
        is_single = (const char *)fg_lookup("__libc_single_threaded", false) ?: &unknown;
    return *is_single;
}

const struct fg_census *fg_census_take(bool is_forced)
{
    if (!fg_threads && !is_forced && has_never_had_threads())
        return &census;
    struct stat tasks;
    const uint64_t links = fg_stat("/proc/self/task", &tasks) ? tasks.st_nlink : 0;
    if (!fg_threads && (links <= LINKS_OF_ONE_THREAD || !fg_thread_table_create()))
        return &census;
    const struct occasion now = {fg_python_first_thread(), links,
                                 __atomic_load_n(&fg_threads->generation, __ATOMIC_ACQUIRE),
                                 fg_own_thread_id()};
    if (is_forced || is_incomplete || memcmp(&now, &last, sizeof now) != 0) {
        last = now;
        recount();
    }
    return &census;
}

bool fg_census_next(const struct fg_census *taken, int *index)
{
    while (taken->is_armed && ++*index < (int)fg_threads->start_count) {
        if (taken->counts[*index] || (*index && *index == fg_threads->threadless_start))
            return true;
    }
    return false;
}

const struct fg_facts *fg_census_facts(const struct fg_census *taken, int index)
{
    static struct fg_facts facts;
    facts = (struct fg_facts){0};
    fg_start_add_facts(&fg_threads->starts[index], taken->counts[index], &facts);
    fg_facts_set(&facts, FG_IF_UNDECIDED, !fg_runtime_named(fg_threads->starts[index].runtime));
    return &facts;
}

void fg_census_write(const struct fg_census *taken, struct fg_text *json)
{
    fg_json_open(json, "lost_threads", '[');
    for (int index = -1, written = 0; fg_census_next(taken, &index) && written < MAX_WRITTEN &&
                                      fg_text_room(json) > json->size * 3 / 4;
         written++) {
        fg_json_open(json, NULL, '{');
        fg_json_number(json, "count", taken->counts[index]);
        fg_json_string(json, "target", fg_threads->starts[index].target);
        fg_json_bool(json, "python", fg_threads->starts[index].is_python);
        fg_start_write(&fg_threads->starts[index], json);
        fg_facts_write(fg_census_facts(taken, index), json);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}

void fg_census_add_threadless(uintptr_t address, bool is_now)
{
    struct fg_extent library;
    if (!fg_thread_table_create() || fg_threads->threadless_start ||
        !fg_object_at(address, &library))
        return;
    fg_threads->threadless_start =
        is_now ? fg_start_here(address, 0) : fg_start_unseen(&library.object, "", false);
    __atomic_add_fetch(&fg_threads->generation, 1, __ATOMIC_RELEASE);
}
