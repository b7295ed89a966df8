#include "stacks/thread_dump.h"

#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/procfs.h"
#include "loader/target_process.h"
#include "stacks/blame.h"
#include "stacks/native/sampler.h"
#include "stacks/native/unwinder.h"
#include "stacks/python/authorship.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/source_line.h"
#include "stacks/python/threads.h"

#define MAX_THREADS 2048
#define BRIEF_PYTHON_FRAMES 12
#define BRIEF_NATIVE_FRAMES 12
#define ATTEMPTS 5
#define MAX_PAUSES 20

#define MIN_ROOM 1024
#define CLOSING_ROOM 256
#define MAX_ROOM_PER_THREAD (40 * 1024)

struct thread {
    pid_t id;
    struct fg_task task;
    uintptr_t python;
    uint64_t stack_hash;
    struct fg_wait wait;
    struct fg_trace trace;
    int count; /* of the identical threads that this one represents; 0 if merged into another */
};

/* The list starts with the leading threads: the main one, then the thread of interest. */
static struct thread leading_threads[2], *threads = leading_threads;
static size_t thread_count;
static int pauses_left;

struct fg_known_caller fg_known_caller;

static struct fg_blame blame;
static struct fg_thread_snapshot snapshot;

static bool is_watchdog(const struct fg_task *task)
{
    return strcmp(task->name, FG_WATCHDOG_NAME) == 0;
}

static struct thread *find(pid_t id)
{
    for (size_t i = 0; i < thread_count; i++) {
        if (threads[i].id == id)
            return &threads[i];
    }
    return NULL;
}

static void add(pid_t id, const struct fg_task *task)
{
    threads[thread_count++] = (struct thread){.id = id, .task = *task, .count = 1};
}

static bool add_if_alive(pid_t pid, pid_t id)
{
    struct fg_task task;
    const bool is_new = !find(id) && fg_task_read(pid, id, &task);
    if (is_new)
        add(id, &task);
    return is_new;
}

/* Returns the list's capacity. If memory is short, only the leading threads are dumped. */
static size_t allocate_threads(void)
{
    struct thread *all = threads == leading_threads ? fg_map(MAX_THREADS * sizeof *all) : NULL;
    if (all)
        threads = memcpy(all, leading_threads, sizeof leading_threads);
    return threads == leading_threads ? FG_COUNT(leading_threads) : MAX_THREADS;
}

struct listing {
    pid_t pid;
    size_t room;
    int64_t omitted;
};

static bool add_or_count(int id, void *context)
{
    struct listing *listing = context;
    struct fg_task task;
    if (find(id) || !fg_task_read(listing->pid, id, &task) || is_watchdog(&task))
        return true;
    if (thread_count < listing->room)
        add(id, &task);
    else
        listing->omitted++;
    return true;
}

static void set_python_thread(uintptr_t python, pid_t id)
{
    struct thread *thread = find(id);
    if (thread && !thread->python)
        thread->python = python;
}

static bool is_known(pid_t pid, const struct thread *thread)
{
    return !pid && thread->id == fg_known_caller.thread;
}

static void sample_running_threads(void)
{
    pid_t running[FG_MAX_SAMPLES];
    size_t count = 0;
    for (size_t i = 0; i < thread_count && count < FG_COUNT(running); i++) {
        if (threads[i].task.state == 'R' && threads[i].id != fg_tid() && !is_known(0, &threads[i]))
            running[count++] = threads[i].id;
    }
    fg_samples_take(running, count);
}

static void trace_caller(struct fg_trace *trace)
{
    fg_native_capture(&blame.native);
    for (trace->depth = 0; trace->depth < blame.native.depth; trace->depth++)
        trace->addresses[trace->depth] = blame.native.frames[trace->depth].address;
}

static bool observe_blocked(pid_t pid, struct thread *thread, bool with_stack)
{
    struct fg_blocked before, after;
    if (!fg_blocked_read(pid, thread->id, &before))
        return false;
    thread->wait = fg_wait_of(pid, &before);
    if (!with_stack)
        return true;
    const struct fg_registers registers =
        fg_registers_at(before.stack_pointer, before.next_instruction);
    fg_unwind(&registers, NULL, &thread->trace);
    if (fg_blocked_read(pid, thread->id, &after) && memcmp(&before, &after, sizeof after) == 0)
        return true;
    thread->trace.depth = 0; /* The thread woke up, so its stack changed while it was read. */
    return false;
}

static bool pause_briefly(void)
{
    const struct timespec pause = {.tv_nsec = 500000};
    return pauses_left-- > 0 && syscall(SYS_nanosleep, &pause, NULL) == 0;
}

static void observe_native(pid_t pid, struct thread *thread, bool with_stack)
{
    thread->wait = FG_NO_WAIT;
    if (!pid && thread->id == fg_tid()) {
        if (with_stack)
            trace_caller(&thread->trace);
        return;
    }
    const struct fg_sample *sample = with_stack && !pid ? fg_sample_of(thread->id) : NULL;
    /* A thread that was asleep a moment ago is probably polling, and will soon block again. */
    const int attempts = thread->task.state == 'R' ? 1 : ATTEMPTS;
    for (int attempt = 1; !observe_blocked(pid, thread, with_stack); attempt++) {
        if (sample) {
            thread->wait = FG_NO_WAIT;
            fg_unwind(&sample->registers, &sample->stack, &thread->trace);
        }
        if (attempt == attempts || !pause_briefly())
            return;
    }
}

static void observe_from(const struct fg_known_caller *known, struct thread *thread)
{
    struct fg_registers registers = fg_registers_at(known->stack_pointer, known->return_address);
    registers.is_in_call = true;
    thread->wait = FG_NO_WAIT;
    fg_unwind(&registers, NULL, &thread->trace);
}

static void observe_all(pid_t pid, bool with_native)
{
    if (with_native && !pid)
        sample_running_threads();
    pauses_left = MAX_PAUSES;
    for (size_t i = 0; i < thread_count; i++) {
        if (is_known(pid, &threads[i]))
            observe_from(&fg_known_caller, &threads[i]);
        else
            observe_native(pid, &threads[i], with_native);
    }
    /* Do this last, so that a new thread that was seen waiting also has its Python frames. */
    fg_python_each_thread(set_python_thread);
}

/* Returns 0 for a thread with no stack at all: such threads must not be merged. */
static uint64_t hash_stack(const struct thread *thread)
{
    const struct fg_python *python = fg_target_python();
    const uint64_t lines = fg_python_stack_hash(thread->python, true);
    uint64_t hash = fg_hash_number(fg_hash_number(FG_HASH_START, lines), thread->wait.kind);
    hash = fg_hash_number(hash, (uint64_t)thread->wait.pid);
    for (size_t i = 0; i < thread->trace.depth; i++) {
        /* Skip the interpreter's own frames: they vary for one line as its code is specialised. */
        const uintptr_t address = thread->trace.addresses[i];
        if (!lines || address < python->start || address >= python->end)
            hash = fg_hash_number(hash, address);
    }
    return lines || thread->trace.depth ? hash : 0;
}

static void merge_identical_threads(size_t kept_apart)
{
    for (size_t i = 0; i < thread_count; i++) {
        threads[i].stack_hash = hash_stack(&threads[i]);
        for (size_t k = 0; i >= kept_apart && threads[i].stack_hash && k < i; k++) {
            if (threads[k].stack_hash == threads[i].stack_hash) {
                threads[k].count++;
                threads[i].count = 0;
                break;
            }
        }
    }
}

/* Fills in blame and snapshot.source. */
static void resolve_location(const struct thread *thread, size_t max_native_frames)
{
    fg_blame_find_where(thread->python, &blame.where);
    fg_source_line(&blame.where, snapshot.source, sizeof snapshot.source);

    const size_t depth = thread->trace.depth;
    fg_native_resolve(thread->trace.addresses,
                      depth < max_native_frames ? depth : max_native_frames, &blame.native);
    fg_native_name(&blame.native);
}

static void write_state(const struct fg_task *task, struct fg_text *json)
{
    fg_json_string(json, "name", task->name);
    fg_json_string(json, "state", (char[]){task->state, '\0'});
}

static void write_thread_keys(const struct thread *thread, enum fg_detail detail,
                              struct fg_text *json)
{
    resolve_location(thread, detail == FG_BRIEF ? BRIEF_NATIVE_FRAMES : FG_MAX_NATIVE_FRAMES);
    fg_json_number(json, "id", thread->id);
    write_state(&thread->task, json);
    fg_json_number(json, "count", thread->count);
    fg_wait_write(&thread->wait, json);
    fg_frame_write(&blame.where, "where", json);
    fg_json_string(json, "source", snapshot.source);
    fg_python_stack_write_inner(
        thread->python, detail == FG_BRIEF ? BRIEF_PYTHON_FRAMES : FG_MAX_PYTHON_FRAMES, json);
    fg_native_write(&blame.native, json);
}

/* Each thread gets its own slice of the buffer, since the stack writers go by a buffer's size. */
static bool write_thread(const struct thread *thread, enum fg_detail detail, size_t threads_left,
                         struct fg_text *json)
{
    if (fg_text_room(json) < MIN_ROOM)
        return false;
    const size_t start = json->length, share = (fg_text_room(json) - CLOSING_ROOM) / threads_left;
    fg_json_open(json, NULL, '{');
    struct fg_text part = fg_text_over(json->data + json->length,
                                       share < MAX_ROOM_PER_THREAD ? share : MAX_ROOM_PER_THREAD);
    write_thread_keys(thread, detail, &part);
    if (fg_text_room(&part) == 0) {
        json->data[json->length = start] = '\0';
        return false;
    }
    json->length += part.length;
    fg_json_close(json, '}');
    return true;
}

/* Writes the leading threads, then Python's, then the rest. Returns how many did not fit. */
static int64_t write_threads(size_t leading, enum fg_detail detail, struct fg_text *json)
{
    int64_t omitted = 0;
    fg_json_open(json, "threads", '[');
    for (size_t i = 0; i < leading; i++)
        omitted += write_thread(&threads[i], detail, leading - i, json) ? 0 : threads[i].count;
    for (int wants_python = 1; wants_python >= 0; wants_python--) {
        for (const struct thread *thread = threads + leading; thread < threads + thread_count;
             thread++) {
            if (thread->count && (thread->python != 0) == wants_python &&
                !write_thread(thread, detail, 1, json))
                omitted += thread->count;
        }
    }
    fg_json_close(json, ']');
    return omitted;
}

bool fg_thread_dump_write(pid_t pid, enum fg_detail detail, pid_t thread_of_interest,
                          struct fg_text *json)
{
    const pid_t id = pid ? pid : fg_pid();
    pid = id == fg_pid() ? 0 : id;
    struct fg_task task;
    thread_count = 0;
    if (id < 0 || fg_text_room(json) < MIN_ROOM || !fg_task_read(pid, 0, &task) ||
        !add_if_alive(pid, id))
        return false;
    if (thread_of_interest > 0)
        add_if_alive(pid, thread_of_interest);
    const size_t leading = thread_count;
    struct listing listing = {pid, detail == FG_BRIEF ? leading : allocate_threads(), 0};
    fg_each_numbered_entry(fg_proc_path(pid, 0, "task").text, add_or_count, &listing);

    const char *obstacle = fg_python_open_target(pid);
    if (!pid)
        obstacle = fg_python_explain_missing_stack();
    observe_all(pid, true);
    merge_identical_threads(leading);

    /* A process also shows as a zombie if only its main thread has ended. */
    const bool has_ended = task.state == 'Z' && task.thread_count <= 1;
    fg_json_number(json, "pid", id);
    fg_json_number(json, "parent_pid", task.parent);
    fg_json_number(json, "start_ticks", task.start_ticks);
    write_state(&task, json);
    fg_json_bool(json, "forked", task.is_forked);
    fg_json_number(json, "wait_status", has_ended ? task.wait_status : -1);
    fg_json_string(json, "obstacle", has_ended ? NULL : obstacle);
    listing.omitted += write_threads(leading, detail, json);
    fg_json_number(json, "omitted_threads", listing.omitted);
    fg_target_close();
    return true;
}

const struct fg_thread_snapshot *fg_thread_snapshot_take(pid_t pid, pid_t thread, bool with_native)
{
    const pid_t id = pid ? pid : fg_pid();
    pid = id == fg_pid() ? 0 : id;
    thread_count = 0;
    if (!add_if_alive(pid, thread ? thread : id))
        return NULL;

    fg_python_open_target(pid);
    observe_all(pid, with_native);
    resolve_location(&threads[0], FG_MAX_NATIVE_FRAMES);
    fg_frame_copy(&snapshot.where, &blame.where);
    struct fg_text place = FG_TEXT(snapshot.place);
    fg_blame_describe(&blame, &place);
    snapshot.native = blame.native;
    fg_target_close();
    return &snapshot;
}

static uintptr_t python_thread_of(pid_t id)
{
    thread_count = 0;
    add(id, &(struct fg_task){0});
    fg_python_each_thread(set_python_thread);
    return threads[0].python;
}

uint64_t fg_thread_python_position(pid_t thread)
{
    return fg_python_stack_hash(python_thread_of(thread), false);
}

bool fg_thread_runs_users_code(pid_t thread)
{
    struct fg_task task;
    if (!fg_python.start)
        return fg_task_read(0, thread, &task);
    struct fg_python_walk walk = fg_python_walk(python_thread_of(thread));
    while (fg_python_step(&walk, &blame.where)) {
        if (fg_path_authorship(blame.where.file).author == FG_BY_USER)
            return true;
    }
    return false;
}
