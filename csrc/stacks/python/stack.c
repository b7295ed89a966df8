#include "stacks/python/stack.h"

#include <string.h>

#include "loader/target_process.h"
#include "stacks/python/line_table.h"
#include "stacks/python/objects.h"
#include "stacks/python/source_check.h"

#define MAX_WALK_STEPS 100000
#define MAX_HASHED_FRAMES 1000
#define REFERENCE_TAG_BITS 3u
#define PICKLED_FILE "<dynamic-code>"

/* Set once a frame has been read successfully. Until then every read is checked, so that a debug
 * or patched interpreter with another layout loses its stack instead of crashing the job. */
static bool is_layout_verified;

uintptr_t fg_python_own_thread(void)
{
    return fg_python.start ? (uintptr_t)fg_python.this_thread() : 0;
}

struct fg_python_walk fg_python_walk(uintptr_t thread)
{
    const struct fg_python_layout *layout = fg_target_python()->layout;
    if (!thread || !layout)
        return (struct fg_python_walk){0};

    /* The calling thread's frames cannot change, unless a shutdown is freeing its state. */
    const bool stable = is_layout_verified && !fg_other_process() &&
                        thread == fg_python_own_thread() && fg_python.is_initialized();
    uintptr_t frame = fg_word_at(thread + layout->thread_frame, stable);
    if (frame && layout->cframe_frame >= 0)
        frame = fg_word_at(frame + (uintptr_t)layout->cframe_frame, stable);
    return (struct fg_python_walk){.layout = layout, .next = frame, .stable = stable};
}

static bool is_python_frame(const struct fg_python_walk *walk)
{
    uint8_t owner = 0;
    if (walk->layout->frame_owner)
        fg_load(&owner, walk->frame + walk->layout->frame_owner, 1, walk->stable);
    return owner < FG_PY_FIRST_NATIVE_OWNER;
}

static void make_absolute(char *file, size_t size)
{
    const char *directory = fg_python_start_directory();
    if (file[0] == '/' || file[0] == '<' || directory[0] != '/')
        return;
    fg_python_check_start_directory(file);
    const char *name = fg_starts_with(file, "./") ? file + 2 : file;
    const size_t prefix = directory[1] ? strlen(directory) : 0, name_size = strlen(name) + 1;
    if (prefix + 1 + name_size > size)
        return;
    memmove(file + prefix + 1, name, name_size);
    memcpy(file, directory, prefix);
    file[prefix] = '/';
}

static void read_function_name(const struct fg_python_walk *walk, struct fg_frame *frame)
{
    const uintptr_t name = fg_word_at(walk->code + walk->layout->code_name, walk->stable);
    struct fg_text function = FG_TEXT(frame->function);
    if (!fg_python_add_string(&function, name, walk->stable) || function.length == 0)
        fg_copy(frame->function, sizeof frame->function, "?");
}

/* dataclasses and attrs generate special methods by exec, nested in a factory function. */
static bool looks_generated(const struct fg_python_walk *walk, const char *name)
{
    const int32_t flags = fg_int_at(walk->code + walk->layout->code_flags, walk->stable);
    return strcmp(name, "<module>") == 0 ||
           (fg_starts_with(name, "__") && flags & FG_PY_CODE_IS_NESTED);
}

/* cloudpickle replaces a function's file name, but sends __file__ with its globals. Code made by
 * exec shares those globals, so check that the file defines the function, if this host has it. */
static __attribute__((noinline)) void recover_pickled_file(const struct fg_python_walk *walk,
                                                           struct fg_frame *frame)
{
    const struct fg_python_layout *layout = walk->layout;
    const uintptr_t globals = fg_word_at(walk->frame + layout->frame_globals, walk->stable);
    const uintptr_t name = fg_python_global(globals, "__file__");
    struct fg_text file = FG_TEXT(frame->file);
    enum fg_source_match match = FG_SOURCE_DIFFERS;
    if (fg_python_add_string(&file, name, false) && file.length && frame->file[0] != '<') {
        make_absolute(frame->file, sizeof frame->file);
        read_function_name(walk, frame);
        const int first_line = fg_int_at(walk->code + layout->code_first_line, walk->stable);
        match = fg_python_source_match(frame->file, frame->function, first_line);
    }
    if (match == FG_SOURCE_DIFFERS ||
        (match == FG_SOURCE_UNREADABLE && looks_generated(walk, frame->function)))
        fg_copy(frame->file, sizeof frame->file, PICKLED_FILE);
}

bool fg_python_step(struct fg_python_walk *walk, struct fg_frame *frame)
{
    const struct fg_python_layout *layout = walk->layout;
    while (walk->next && walk->steps++ < MAX_WALK_STEPS) {
        walk->frame = walk->next;
        walk->next = fg_word_at(walk->frame + layout->frame_previous, walk->stable);
        if (!is_python_frame(walk))
            continue;
        walk->code = fg_word_at(walk->frame + layout->frame_code, walk->stable) &
                     ~(uintptr_t)REFERENCE_TAG_BITS;
        if (!fg_python_has_type(walk->code, fg_target_python()->code_type, walk->stable))
            return false;

        struct fg_text file = FG_TEXT(frame->file);
        if (!fg_python_add_string(&file, fg_word_at(walk->code + layout->code_file, walk->stable),
                                  walk->stable))
            continue;
        if (!is_layout_verified && !fg_other_process())
            is_layout_verified = true;
        /* From 3.13, a constructor is called from an internal frame whose file is "__init__". */
        if (file.length == 0 || strcmp(frame->file, "__init__") == 0)
            continue;
        const size_t prefix = strlen(FG_OWN_FILE_PREFIX);
        if (fg_starts_with(frame->file, FG_OWN_FILE_PREFIX))
            memmove(frame->file, frame->file + prefix, file.length - prefix + 1);
        if (strcmp(frame->file, PICKLED_FILE) == 0)
            recover_pickled_file(walk, frame);
        else
            make_absolute(frame->file, sizeof frame->file);
        return true;
    }
    return false;
}

static int64_t instruction_offset(const struct fg_python_walk *walk)
{
    const struct fg_python_layout *layout = walk->layout;
    const uintptr_t field = walk->frame + layout->frame_instruction;
    if (!layout->code_instructions)
        return (int64_t)fg_int_at(field, walk->stable) * (layout->lines == FG_LINES_RANGES ? 2 : 1);

    uintptr_t first = walk->code + layout->code_instructions;
    if (layout->code_copies) {
        /* Another thread may replace this array at any time. */
        const uintptr_t copies = fg_word_at(walk->code + layout->code_copies, walk->stable);
        const uint32_t index =
            (uint32_t)fg_int_at(walk->frame + layout->frame_copy_index, walk->stable);
        first = fg_word_at(copies + 8 + (uintptr_t)index * 8, false);
    }
    return (int64_t)(fg_word_at(field, walk->stable) - first);
}

void fg_python_read_position(const struct fg_python_walk *walk, struct fg_frame *frame)
{
    const struct fg_python_layout *layout = walk->layout;
    read_function_name(walk, frame);
    const uintptr_t bytes = fg_word_at(walk->code + layout->code_lines, walk->stable);
    const uintptr_t start = bytes + layout->object_size + 16;
    const size_t size = bytes ? fg_word_at(bytes + layout->object_size, walk->stable) : 0;
    struct fg_byte_reader table = {.at = start, .end = start + size, .stable = walk->stable};
    const int first_line = fg_int_at(walk->code + layout->code_first_line, walk->stable);
    const int line = fg_python_line_at(layout->lines, &table, first_line, instruction_offset(walk));
    frame->line = line > 0 ? line : 0;
}

bool fg_python_is_in(const char *function)
{
    static struct fg_frame innermost;
    struct fg_python_walk walk = fg_python_walk(fg_python_own_thread());
    if (!fg_python_step(&walk, &innermost))
        return false;
    fg_python_read_position(&walk, &innermost);
    return strcmp(innermost.function, function) == 0;
}

void fg_frame_copy(struct fg_frame *into, const struct fg_frame *frame)
{
    into->line = frame->line;
    fg_copy(into->function, sizeof into->function, frame->function);
    fg_copy(into->file, sizeof into->file, frame->file);
}

void fg_frame_write(const struct fg_frame *frame, const char *key, struct fg_text *json)
{
    if (!frame->file[0]) {
        fg_json_null(json, key);
        return;
    }
    fg_json_open(json, key, '{');
    fg_json_string(json, "file", frame->file);
    fg_json_number(json, "line", frame->line);
    fg_json_string(json, "function", frame->function);
    fg_json_close(json, '}');
}

void fg_frame_describe(const struct fg_frame *frame, struct fg_text *text)
{
    const char *directory = fg_python_start_directory();
    const size_t length = strlen(directory);
    const bool is_under =
        length && fg_starts_with(frame->file, directory) && frame->file[length] == '/';
    fg_text_add(text, is_under ? frame->file + length + 1 : frame->file);
    fg_text_add(text, ":");
    fg_text_number(text, frame->line);
}

static struct fg_frame frame;

const char *fg_python_explain_missing_stack(void)
{
    struct fg_python_walk walk = fg_python_walk(fg_python_own_thread());
    const bool is_other_build = !is_layout_verified && walk.next && !fg_python_step(&walk, &frame);
    if (!fg_python.start || (fg_python.layout && !is_other_build))
        return NULL;
    static char sentence[192];
    struct fg_text text = FG_TEXT(sentence);
    fg_text_add(&text, "no Python stack");
    fg_text_add(&text, fg_python.has_unknown_fork_exec ? ", and no spawning of subprocesses" : "");
    fg_text_add(&text, ": this forkguard does not know ");
    fg_text_add(&text, is_other_build ? "this build of Python " : "Python ");
    fg_text_add(&text, fg_python.version);
    fg_text_add(&text, fg_python.minor > fg_python_newest_minor() ? "; upgrade forkguard" : "");
    return sentence;
}

uint64_t fg_python_stack_hash(uintptr_t thread, bool by_line)
{
    uint64_t hash = 0;
    struct fg_python_walk walk = fg_python_walk(thread);
    while (walk.steps < MAX_HASHED_FRAMES && fg_python_step(&walk, &frame)) {
        if (by_line)
            fg_python_read_position(&walk, &frame);
        const int64_t position = by_line ? frame.line : instruction_offset(&walk);
        hash = fg_hash_number(fg_hash_number(hash, walk.code), (uint64_t)position);
    }
    return hash;
}

uint64_t fg_python_quick_hash(uint64_t seed, int max_frames)
{
    uint64_t hash = fg_hash_number(0, seed);
    const struct fg_python_layout *layout = fg_python.layout;
    const bool is_readable = is_layout_verified && layout && fg_python.is_initialized();
    const char *thread = is_readable ? fg_python.this_thread() : NULL;
    const char *at = thread ? *(char **)(thread + layout->thread_frame) : NULL;
    if (at && layout->cframe_frame >= 0)
        at = *(char **)(at + layout->cframe_frame);
    for (; at && max_frames-- > 0; at = *(char **)(at + layout->frame_previous)) {
        const uint64_t instruction = *(uint32_t *)(at + layout->frame_instruction);
        hash = fg_hash_number(hash, *(uintptr_t *)(at + layout->frame_code) ^ instruction << 32);
    }
    return hash;
}

void fg_python_stack_write_inner(uintptr_t thread, int max_frames, struct fg_text *json)
{
    struct fg_python_walk walk = fg_python_walk(thread);
    int64_t written = 0, omitted = 0;

    fg_json_open(json, "python_stack", '[');
    while (fg_python_step(&walk, &frame)) {
        if (written == max_frames || fg_text_room(json) < json->size / 2) {
            omitted++;
            continue;
        }
        fg_python_read_position(&walk, &frame);
        fg_frame_write(&frame, NULL, json);
        written++;
    }
    fg_json_close(json, ']');
    fg_json_number(json, "omitted_python_frames", omitted);
}
