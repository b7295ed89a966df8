#include "stacks/blame.h"

#include <string.h>

#include "stacks/python/authorship.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/threads.h"
#include "stacks/waits.h"

#define MAX_ROUTE_STEPS 6
#define STEP_SIZE 48
#define MAX_SEARCHED_THREADS 1024
/* Deeper in a stack lie other libraries' frames, and stale addresses from earlier calls. */
#define SEARCHED_STACK_BYTES 2048

static struct fg_frame frame;
static struct fg_blame current;

/* "<prefix>/bin/trainer" is pip's entry-point script, if it calls code in "<prefix>/lib". */
static bool is_console_script(const char *file, const char *prefix)
{
    const size_t length = strlen(prefix);
    return length && fg_starts_with(file, prefix) && fg_starts_with(file + length, "/bin/");
}

static bool is_outermost(struct fg_python_walk walk)
{
    static struct fg_frame outer;
    return !fg_python_step(&walk, &outer);
}

void fg_blame_find_where(uintptr_t thread, struct fg_frame *where)
{
    static char environment[FG_PATH_SIZE];
    struct fg_python_walk walk = fg_python_walk(thread);
    bool called_worker_start = false;

    if (environment[0]) /* A needless write would cost a page copy after each fork. */
        environment[0] = '\0';
    /* Read frames straight into the result until one must be kept: that writes one page less. */
    struct fg_frame *seen = where;
    while (fg_python_step(&walk, seen)) {
        const struct fg_authorship authorship = fg_path_authorship(seen->file);
        /* "python -c" is the user's code, unless multiprocessing ran it to start a worker. */
        const bool is_command =
            strcmp(seen->file, "<string>") == 0 && !called_worker_start && is_outermost(walk);
        if (is_command ||
            (authorship.author == FG_BY_USER && !is_console_script(seen->file, environment))) {
            fg_python_read_position(&walk, seen);
            if (seen != where)
                fg_frame_copy(where, seen);
            return;
        }
        if (authorship.prefix_length) {
            struct fg_text text = FG_TEXT(environment);
            fg_text_add_bytes(&text, seen->file, authorship.prefix_length);
        }
        called_worker_start =
            fg_ends_with(seen->file, "/spawn.py") || fg_ends_with(seen->file, "/forkserver.py");
        if (authorship.author == FG_BY_PACKAGE && seen == where) {
            fg_python_read_position(&walk, where);
            seen = &frame;
        }
    }
    if (seen == where)
        where->file[0] = '\0';
}

struct fg_native_stack *fg_blame_native_stack(struct fg_blame *blame)
{
    if (!blame->has_native_stack)
        fg_native_capture(&blame->native);
    blame->has_native_stack = true;
    return &blame->native;
}

static bool is_blocked_in(uintptr_t thread, const struct fg_extent *library)
{
    const pid_t id = fg_python_thread_id(thread);
    struct fg_blocked blocked;
    if (!id || !fg_blocked_read(0, id, &blocked))
        return false;
    uintptr_t words[32];
    for (size_t done = 0; done < SEARCHED_STACK_BYTES; done += sizeof words) {
        if (!fg_peek(words, blocked.stack_pointer + done, sizeof words))
            return false;
        for (size_t i = 0; i < FG_COUNT(words); i++) {
            if (words[i] >= library->start && words[i] < library->data_start)
                return true;
        }
    }
    return false;
}

/* The Python thread that a native thread works for: the one that is blocked in the native thread's
 * library, or else the main thread. */
static uintptr_t find_waiting_thread(const struct fg_native_stack *stack)
{
    struct fg_extent library;
    const int index = fg_native_first_own_frame(stack);
    const bool has_library = index >= 0 && fg_object_at(stack->frames[index].address, &library);

    uintptr_t thread = fg_python_first_thread();
    for (int seen = 0; thread && seen < MAX_SEARCHED_THREADS; seen++) {
        const uintptr_t older = fg_python_next_thread(thread);
        if (!older || (has_library && is_blocked_in(thread, &library)))
            break;
        thread = older;
    }
    return thread;
}

struct fg_blame *fg_blame_now(void)
{
    current.has_native_stack = false;
    current.python_thread = fg_python_own_thread();
    current.is_borrowed = !current.python_thread && fg_python_first_thread();
    if (current.is_borrowed)
        current.python_thread = find_waiting_thread(fg_blame_native_stack(&current));
    fg_blame_find_where(current.python_thread, &current.where);
    return &current;
}

struct steps {
    size_t count; /* innermost first */
    char names[MAX_ROUTE_STEPS][STEP_SIZE];
};

/* "torch", "import torch" and "torch DataLoader" are one library. */
static bool is_same_library(const char *one, const char *other)
{
    one += fg_starts_with(one, "import ") ? strlen("import ") : 0;
    other += fg_starts_with(other, "import ") ? strlen("import ") : 0;
    const size_t length = strcspn(one, " ");
    return strcspn(other, " ") == length && strncmp(one, other, length) == 0;
}

/* A library is listed once, where the route first enters it, under its longest name. When the
 * route is full, the new step replaces the outermost one, so that both ends are kept. */
static void add_step(struct steps *steps, char name[static STEP_SIZE])
{
    if (!name[0])
        return;
    size_t kept = 0;
    for (size_t i = 0; i < steps->count; i++) {
        if (!is_same_library(steps->names[i], name))
            memmove(steps->names[kept++], steps->names[i], STEP_SIZE);
        else if (strlen(steps->names[i]) > strlen(name))
            fg_copy(name, STEP_SIZE, steps->names[i]);
    }
    steps->count = kept < MAX_ROUTE_STEPS ? kept + 1 : kept;
    fg_copy(steps->names[steps->count - 1], STEP_SIZE, name);
}

static void name_step(const struct fg_frame *inner, struct fg_text *name)
{
    const struct fg_authorship authorship = fg_path_authorship(inner->file);
    if (fg_starts_with(authorship.package, "importlib") ||
        fg_starts_with(authorship.package, "forkguard/"))
        return;
    if (authorship.package_length && strcmp(inner->function, "<module>") == 0)
        fg_text_add(name, "import ");
    fg_text_add_bytes(name, authorship.package, authorship.package_length);
    if (fg_ends_with(inner->file, "/torch/utils/data/dataloader.py"))
        fg_text_add(name, " DataLoader");
}

static void add_python_steps(const struct fg_blame *blame, struct steps *steps,
                             struct fg_route *route)
{
    struct fg_python_walk walk = fg_python_walk(blame->python_thread);
    while (fg_python_step(&walk, &frame)) {
        fg_python_read_position(&walk, &frame);
        if (frame.line == blame->where.line && strcmp(frame.file, blame->where.file) == 0)
            return;
        char name[STEP_SIZE];
        struct fg_text text = FG_TEXT(name);
        name_step(&frame, &text);
        if (steps->count == 0)
            route->via_subprocess = strcmp(frame.function, "_execute_child") == 0 ||
                                    strcmp(frame.function, "spawnv_passfds") == 0;
        route->via_data_loader |= strcmp(name, "torch DataLoader") == 0;
        route->via_workers |= fg_ends_with(frame.file, "/popen_fork.py");
        route->via_process_pool |= fg_ends_with(frame.file, "/concurrent/futures/process.py");
        add_step(steps, name);
    }
}

static void name_call(const struct fg_blame *blame, const char *call, const struct fg_route *route,
                      struct fg_text *text)
{
    const int index = fg_native_first_own_frame(&blame->native);
    const uintptr_t caller = index < 0 ? 0 : blame->native.frames[index].address;

    if (fg_starts_with(call, "os.") || (route->via_subprocess && !blame->is_borrowed)) {
        fg_text_add(text, route->via_subprocess ? "fork + exec" : call);
        return;
    }
    if (caller >= fg_python.start && caller < fg_python.end) {
        fg_text_add(text, "os.");
    } else if (index >= 0) {
        const char *library = fg_object_name(&blame->native.frames[index].object);
        const char *symbol = blame->native.symbols[index];
        if (symbol[0] && !fg_starts_with(symbol, "_Z")) /* Skip mangled C++ names. */
            fg_text_format(text, "%s in ", symbol);
        fg_text_format(text, "%s > ", library);
    }
    fg_text_add(text, call);
}

void fg_blame_route(const struct fg_blame *blame, const char *call, bool is_subprocess,
                    struct fg_route *route)
{
    struct steps steps = {0};
    *route = (struct fg_route){0};
    add_python_steps(blame, &steps, route);
    route->via_subprocess |= is_subprocess;

    struct fg_text text = FG_TEXT(route->text);
    while (steps.count)
        fg_text_format(&text, "%s > ", steps.names[--steps.count]);
    if (blame->is_borrowed)
        fg_text_add(&text, "a native thread > ");
    name_call(blame, call, route, &text);
}

void fg_blame_describe(const struct fg_blame *blame, struct fg_text *text)
{
    const char *function = blame->where.function;
    if (blame->where.file[0]) {
        fg_frame_describe(&blame->where, text);
    } else {
        const int index = fg_native_first_own_frame(&blame->native);
        if (index < 0) {
            fg_text_add(text, "an unknown place");
            return;
        }
        const struct fg_native_frame *native = &blame->native.frames[index];
        fg_text_format(text, "%s+0x%lx", fg_object_name(&native->object),
                       native->address - native->object.base);
        function = blame->native.symbols[index];
    }
    fg_text_format(text, function[0] ? " in %s" : "", function);
}
