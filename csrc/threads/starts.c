#include "threads/starts.h"

#include <string.h>

#include "base/settings.h"
#include "stacks/blame.h"
#include "stacks/python/authorship.h"
#include "stacks/python/interpreter.h"
#include "threads/runtimes.h"

static struct fg_start draft;
static struct fg_frame frame;
static struct fg_native_stack stack;

static void begin_draft(void)
{
    memset(&draft, 0, offsetof(struct fg_start, where));
    draft.where.file[0] = draft.where.line = 0;
    draft.time_us = fg_now_microseconds();
}

static void set_runtime(const char *name)
{
    fg_copy(draft.runtime, sizeof draft.runtime, name);
}

const char *fg_library_runtime_name(const struct fg_object *library)
{
    const struct fg_runtime *runtime = fg_runtime_of_library(library);
    return runtime ? fg_wording + runtime->name : fg_object_name(library);
}

static void set_runtime_by_file(const char *file)
{
    const struct fg_runtime *runtime = fg_runtime_of_python_file(file);
    const struct fg_authorship authorship = fg_path_authorship(file);
    struct fg_text name = FG_TEXT(draft.runtime);
    if (runtime)
        fg_text_add(&name, fg_wording + runtime->name);
    else if (authorship.author == FG_BY_USER || !authorship.package_length)
        fg_text_add(&name, FG_RUNTIME_THREADING);
    else
        fg_text_add_bytes(&name, authorship.package, authorship.package_length);
}

static bool is_in_threading(const char *file)
{
    return fg_ends_with(file, "/threading.py") && fg_path_authorship(file).author == FG_BY_PYTHON;
}

/* Reads the frames from the call out to the job's line. */
static void read_python_callers(uintptr_t thread)
{
    fg_blame_find_where(thread, &draft.where);
    struct fg_python_walk walk = fg_python_walk(thread);
    while (fg_python_step(&walk, &frame)) {
        if (draft.is_python && !draft.runtime[0] && !is_in_threading(frame.file))
            set_runtime_by_file(frame.file);
        if (strcmp(frame.file, draft.where.file) == 0)
            return;
        draft.is_in_import |= strstr(frame.file, "importlib._bootstrap") != NULL;
    }
}

/* A std::thread starts in libstdc++, so its owner is the library that calls that. */
static void set_native_runtime(uintptr_t address)
{
    struct fg_extent extent;
    const int caller = fg_native_first_own_frame(&stack);
    if (fg_object_at(address, &extent) && !fg_is_language_library(&extent.object))
        set_runtime(fg_library_runtime_name(&extent.object));
    else if (caller >= 0)
        set_runtime(fg_library_runtime_name(&stack.frames[caller].object));
}

uint16_t fg_start_here(uintptr_t address, uint16_t creator)
{
    const uintptr_t python_thread = fg_python_own_thread();
    begin_draft();
    draft.is_python = address >= fg_python.start && address < fg_python.end;
    read_python_callers(python_thread);
    if (!python_thread) {
        fg_frame_copy(&draft.where, &fg_threads->starts[creator].where);
        draft.is_in_import = fg_threads->starts[creator].is_in_import;
    }
    if (draft.is_python) {
        if (!draft.runtime[0])
            set_runtime(FG_RUNTIME_THREADING);
        return fg_start_intern(&draft);
    }
    fg_native_capture(&stack);
    for (size_t i = 0; !draft.where.file[0] && i < stack.depth && i < FG_COUNT(draft.callers); i++)
        draft.callers[draft.caller_count++] = stack.frames[i].address;
    set_native_runtime(address);
    return draft.runtime[0] ? fg_start_intern(&draft) : 0;
}

uint16_t fg_start_unseen(const struct fg_object *library, const char *thread_name, bool is_main)
{
    const struct fg_runtime *runtime = fg_runtime_of_thread_name(thread_name);
    begin_draft();
    draft.is_unseen = true;
    draft.is_main = is_main;
    draft.is_python = !library;
    set_runtime(runtime   ? fg_wording + runtime->name
                : library ? fg_library_runtime_name(library)
                          : FG_RUNTIME_THREADING);
    return fg_start_intern(&draft);
}

uint16_t fg_start_with_target(uint16_t start, uintptr_t python_thread)
{
    static struct fg_frame target;
    target.file[0] = '\0';
    struct fg_python_walk walk = fg_python_walk(python_thread);
    while (fg_python_step(&walk, &frame)) {
        if (!is_in_threading(frame.file)) {
            fg_python_read_position(&walk, &frame);
            fg_frame_copy(&target, &frame);
        }
    }
    if (!target.file[0])
        return 0;
    draft = fg_threads->starts[start];
    if (strcmp(draft.runtime, FG_RUNTIME_THREADING) == 0 || fg_runtime_of_python_file(target.file))
        set_runtime_by_file(target.file);
    if (strcmp(draft.runtime, FG_RUNTIME_THREADING) == 0)
        fg_copy(draft.target, sizeof draft.target, target.function);
    return fg_start_intern(&draft);
}

bool fg_start_arms(const struct fg_start *start)
{
    const struct fg_runtime *runtime = fg_runtime_named(start->runtime);
    return !runtime || !(runtime->survives || (runtime->survives_import && start->is_in_import));
}

static void describe_thread(const struct fg_start *start, struct fg_text *text)
{
    if (start->is_main)
        fg_text_add(text, "The main thread");
    else if (start->target[0])
        fg_text_format(text, "The thread running %s()", start->target);
    else if (strcmp(start->runtime, FG_RUNTIME_THREADING) == 0)
        fg_text_add(text, "A Python thread");
    else
        fg_text_format(text, "A thread of %s", start->runtime);
}

static void describe_time(const struct fg_start *start, struct fg_text *text)
{
    if (start->where.file[0]) {
        fg_text_add(text, start->is_in_import ? "in the import at " : "at ");
        fg_frame_describe(&start->where, text);
    } else {
        fg_text_add(text, start->is_main ? "with the process" : "before the fork");
    }
}

void fg_start_add_facts(const struct fg_start *start, int64_t count, struct fg_facts *facts)
{
    fg_facts_set_value(facts, FG_VALUE_RUNTIME, start->runtime);
    fg_facts_set(facts, FG_IF_ONE_THREAD, count == 1);
    FG_FORMAT(facts->values[FG_VALUE_THREADS], count == 1 ? "%ld thread" : "%ld threads", count);
    struct fg_text thread = FG_TEXT(facts->values[FG_VALUE_THREAD]);
    describe_thread(start, &thread);
    struct fg_text time = FG_TEXT(facts->values[FG_VALUE_ARMED]);
    describe_time(start, &time);
}

void fg_start_write(const struct fg_start *start, struct fg_text *json)
{
    fg_frame_write(&start->where, "where", json);
    fg_native_resolve(start->callers, start->caller_count, &stack);
    fg_native_name(&stack);
    fg_native_write(&stack, json);
    fg_json_number(json, "started_us", start->is_unseen ? -1 : start->time_us);
}
