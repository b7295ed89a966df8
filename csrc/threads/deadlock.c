#include "threads/deadlock.h"

#include <linux/futex.h>
#include <string.h>

#include "base/procfs.h"
#include "loader/target_process.h"
#include "stacks/native/unwinder.h"
#include "stacks/python/authorship.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/threads.h"
#include "threads/locks.h"
#include "threads/runtimes.h"
#include "threads/starts.h"

/* The thread that is being examined. */
static struct {
    pid_t pid, id;
    struct fg_blocked wait;
    struct fg_blame blame;
} suspect;

static struct fg_trip trip;

static bool is_private_futex(const struct fg_blocked *wait)
{
    return wait->call == SYS_futex && wait->arguments[1] & FUTEX_PRIVATE_FLAG;
}

bool fg_deadlock_is_possible(const struct fg_blocked *wait)
{
    return is_private_futex(wait) || fg_blocked_is_poll(wait);
}

/* Only another thread of the process, or a signal, can end such a wait. */
static bool waits_for_another_thread(pid_t thread)
{
    struct fg_blocked wait;
    return fg_blocked_read(suspect.pid, thread, &wait) && is_private_futex(&wait) &&
           !wait.arguments[3];
}

static bool note_if_active(int thread, void *is_any_active)
{
    struct fg_task task;
    if (thread == suspect.id || waits_for_another_thread(thread) ||
        !fg_task_read(suspect.pid, thread, &task) || strcmp(task.name, FG_WATCHDOG_NAME) == 0)
        return true;
    *(bool *)is_any_active = true;
    return false;
}

/* An active thread may be doing the work that the suspect waits for. */
static bool is_any_other_thread_active(void)
{
    bool is_any_active = false;
    fg_each_numbered_entry(fg_proc_path(suspect.pid, 0, "task").text, note_if_active,
                           &is_any_active);
    return is_any_active;
}

/* A runtime that notices the fork starts new threads in the child. */
static bool has_active_threads(const char *runtime)
{
    const struct fg_thread_table *table = trip.child->table;
    for (size_t i = 0; i < table->thread_count; i++) {
        const struct fg_thread *thread = &table->threads[i];
        if (thread->state == FG_THREAD_LIVE && thread->process == trip.child->pid &&
            thread->id != suspect.id &&
            strcmp(table->starts[thread->start].runtime, runtime) == 0 &&
            !waits_for_another_thread(thread->id))
            return true;
    }
    return false;
}

static bool blame_start(int start, const char *runtime)
{
    trip.start = start;
    trip.runtime = runtime;
    trip.threads = start < 0 ? 0 : fg_inheritance_count_lost(trip.child)[start];
    return start >= 0;
}

/* The first start that lost a thread of this kind, or -1. */
static int find_lost(bool is_python)
{
    const uint16_t *counts = fg_inheritance_count_lost(trip.child);
    for (size_t i = 0; i < trip.child->table->start_count; i++) {
        const struct fg_start *start = &trip.child->table->starts[i];
        if (counts[i] && start->is_python == is_python && fg_start_arms(start))
            return (int)i;
    }
    return -1;
}

/* The object that asked for the wait, or NULL. */
static const struct fg_native_frame *waiting_frame(void)
{
    static struct fg_trace trace;
    struct fg_native_stack *stack = &suspect.blame.native;
    if (!suspect.blame.has_native_stack) {
        const struct fg_registers registers =
            fg_registers_at(suspect.wait.stack_pointer, suspect.wait.next_instruction);
        fg_unwind(&registers, NULL, &trace);
        fg_native_resolve(trace.addresses, trace.depth, stack);
        suspect.blame.has_native_stack = true;
    }
    const int index = fg_native_first_own_frame(stack);
    return index < 0 ? NULL : &stack->frames[index];
}

static bool is_in_interpreter(const struct fg_native_frame *frame)
{
    const struct fg_python *python = fg_target_python();
    return frame && frame->address >= python->start && frame->address < python->end;
}

/* Not the program itself: all of a C program's waits are in it, whatever they are for. */
static bool waits_in_library(bool is_known)
{
    const struct fg_native_frame *frame = find_lost(false) < 0 ? NULL : waiting_frame();
    if (!frame || is_in_interpreter(frame) || fg_object_is_program(&frame->object))
        return false;
    static char name[sizeof trip.child->table->starts->runtime];
    fg_copy(name, sizeof name, fg_library_runtime_name(&frame->object));
    const struct fg_runtime *runtime = fg_runtime_named(name);
    if (!runtime != !is_known || !(is_private_futex(&suspect.wait) || (runtime && runtime->polls)))
        return false;
    return blame_start(fg_inheritance_find_start(trip.child, name), NULL) &&
           !(runtime ? has_active_threads(name) : is_any_other_thread_active());
}

static bool waits_for_held_lock(void)
{
    const struct fg_thread *holder = fg_lock_lost_holder(trip.child, &suspect.wait);
    return holder && blame_start(holder->start, "lock");
}

static bool waits_for_inherited_lock(void)
{
    struct fg_task task;
    if (!fg_task_read(suspect.pid, 0, &task) || !fg_lock_is_inherited(&suspect.wait, task.parent))
        return false;
    trip.conditions = FG_IF_HOLDER_GUESSED;
    return blame_start(find_lost(true), "lock");
}

static bool is_file_of_lost_threads(const char *file)
{
    for (const struct fg_runtime *runtime = fg_runtimes; runtime->name; runtime++) {
        const char *name = fg_wording + runtime->name;
        if (fg_path_matches(file, runtime->waits_in) &&
            blame_start(runtime->starts_in ? fg_inheritance_find_start(trip.child, name)
                                           : find_lost(true),
                        name))
            return true;
    }
    const struct fg_authorship authorship = fg_path_authorship(file);
    char package[sizeof trip.child->table->starts->runtime];
    struct fg_text name = FG_TEXT(package);
    fg_text_add_bytes(&name, authorship.package, authorship.package_length);
    return !fg_runtime_named(package) &&
           blame_start(fg_inheritance_find_start(trip.child, package), NULL);
}

/* Looks at the libraries that the child's own code has called. */
static bool waits_in_package(void)
{
    static struct fg_frame frame;
    struct fg_python_walk walk = fg_python_walk(suspect.blame.python_thread);
    while (fg_python_step(&walk, &frame) && fg_path_authorship(frame.file).author != FG_BY_USER &&
           !fg_ends_with(frame.file, "/multiprocessing/process.py")) {
        if (is_file_of_lost_threads(frame.file))
            return true;
        /* Further out, an import is only how the waiting module came to run. */
        fg_python_read_position(&walk, &frame);
        if (strcmp(frame.function, "<module>") == 0)
            break;
    }
    return false;
}

static void keep_if_suspect(uintptr_t python_thread, pid_t id)
{
    if (id == suspect.id && !suspect.blame.python_thread)
        suspect.blame.python_thread = python_thread;
}

static void find_python_thread(pid_t thread)
{
    suspect.id = thread;
    suspect.blame.python_thread = 0;
    fg_python_each_thread(keep_if_suspect);
}

static bool find_cause(void)
{
    if (waits_in_library(true))
        return true;
    if (!is_private_futex(&suspect.wait))
        return false;
    if (waits_for_held_lock() || waits_in_library(false))
        return true;
    return find_lost(true) >= 0 && (waits_in_package() || waits_for_inherited_lock()) &&
           is_in_interpreter(waiting_frame()) && !is_any_other_thread_active();
}

static bool has_lost_polling_runtime(void)
{
    for (const struct fg_runtime *runtime = fg_runtimes; runtime->name; runtime++) {
        if (runtime->polls &&
            fg_inheritance_find_start(trip.child, fg_wording + runtime->name) >= 0)
            return true;
    }
    return false;
}

const struct fg_trip *fg_deadlock_find(pid_t pid, pid_t thread)
{
    trip = (struct fg_trip){FG_FORK_DEADLOCK, fg_inheritance_of_target(), .blame = &suspect.blame};
    if (!trip.child || !fg_blocked_read(pid, thread, &suspect.wait) ||
        !(is_private_futex(&suspect.wait) ||
          (fg_blocked_is_poll(&suspect.wait) && has_lost_polling_runtime())))
        return NULL;
    suspect.pid = pid;
    suspect.blame.has_native_stack = false;
    find_python_thread(thread);
    fg_blame_find_where(suspect.blame.python_thread, &suspect.blame.where);
    /* A thread without a line of the job's is a pool's idle worker. */
    if ((thread != pid && !suspect.blame.where.file[0]) || !find_cause())
        return NULL;
    waiting_frame(); /* The record needs the native stack. */
    trip.has_timeout = !is_private_futex(&suspect.wait) || suspect.wait.arguments[3];
    return &trip;
}

uint64_t fg_deadlock_position(pid_t thread)
{
    find_python_thread(thread);
    return fg_python_stack_hash(suspect.blame.python_thread, false);
}

void fg_deadlock_write_cause(pid_t pid, struct fg_text *json)
{
    pid_t threads[64];
    struct fg_task task;
    if (pid == fg_pid() || !fg_task_read(pid, 0, &task) || !task.is_forked)
        return;
    const size_t count = fg_threads_list(pid, threads, FG_COUNT(threads));
    const struct fg_trip *found = NULL;
    fg_python_open_target(pid);
    for (size_t i = 0; i < count && !found; i++)
        found = fg_deadlock_find(pid, threads[i]);
    if (found) {
        fg_json_open(json, "deadlock", '{');
        fg_facts_write(&fg_trip_describe(found)->facts, json);
        fg_json_close(json, '}');
    }
    fg_target_close();
}
