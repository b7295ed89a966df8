#include "stacks/python/stack.h"

#include <string.h>

#include "stacks/python/line_table.h"
#include "stacks/python/objects.h"
#include "stacks/python/source_check.h"

#define LONGEST_WALK 100000
#define MOST_HASHED_FRAMES 1000
#define REFERENCE_TAG_BITS 3u
#define PICKLED_FILE "<dynamic-code>"

/* Set once a frame has proved the layout right. Until then no read is trusted, so that a debug or
 * patched interpreter costs the stack and not the job. */
static bool layout_is_proven;

/* Whose frames the walk in hand reads. Each walk sets it as it starts. */
static const struct fg_python *python = &fg_python;

uintptr_t fg_python_own_thread(void)
{
    return fg_python.start ? (uintptr_t)fg_python.this_thread() : 0;
}

uintptr_t fg_python_first_thread(void)
{
    void *interpreter =
        fg_python.layout && fg_python.is_initialized() ? fg_python.main_interpreter() : NULL;
    return interpreter ? (uintptr_t)fg_python.first_thread(interpreter) : 0;
}

uintptr_t fg_python_next_thread(uintptr_t thread)
{
    return fg_word_at(thread + FG_PY_THREAD_NEXT, false);
}

uintptr_t fg_python_pthread_of(uintptr_t thread)
{
    return fg_word_at(thread + fg_target_python()->layout->thread_id, false);
}

struct fg_python_walk fg_python_walk(uintptr_t thread)
{
    if (!thread || !fg_target_python()->layout)
        return (struct fg_python_walk){0};

    if (python != fg_target_python()) /* Writing would cost a copied page after each fork. */
        python = fg_target_python();
    /* Our own frames cannot change under us, unless a shutdown is freeing the thread. */
    const bool stable = layout_is_proven && python == &fg_python &&
                        thread == fg_python_own_thread() && fg_python.is_initialized();
    uintptr_t frame = fg_word_at(thread + python->layout->thread_frame, stable);
    if (frame && python->layout->cframe_frame >= 0)
        frame = fg_word_at(frame + (uintptr_t)python->layout->cframe_frame, stable);
    return (struct fg_python_walk){.next = frame, .stable = stable};
}

static bool runs_python(const struct fg_python_walk *walk)
{
    uint8_t owner = 0;
    if (python->layout->frame_owner)
        fg_load(&owner, walk->frame + python->layout->frame_owner, 1, walk->stable);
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
    const uintptr_t name = fg_word_at(walk->code + python->layout->code_name, walk->stable);
    struct fg_text function = FG_TEXT(frame->function);
    if (!fg_python_add_string(python, &function, name, walk->stable) || function.length == 0)
        fg_copy(frame->function, sizeof frame->function, "?");
}

/* dataclasses and its kin generate special methods, inside a function that holds their constants.
 */
static bool looks_generated(const struct fg_python_walk *walk, const char *name)
{
    const int32_t flags = fg_int_at(walk->code + python->layout->code_flags, walk->stable);
    return strcmp(name, "<module>") == 0 ||
           (fg_starts_with(name, "__") && flags & FG_PY_CODE_IS_NESTED);
}

/* cloudpickle erases a function's file, but sends __file__ with its globals. Code that exec made
 * has those globals too, so the file must hold the function. Another host may lack the file. */
static __attribute__((noinline)) void recover_pickled_file(const struct fg_python_walk *walk,
                                                           struct fg_frame *frame)
{
    const struct fg_python_layout *layout = python->layout;
    const uintptr_t globals = fg_word_at(walk->frame + layout->frame_globals, walk->stable);
    const uintptr_t name = fg_python_global(python, globals, "__file__");
    struct fg_text file = FG_TEXT(frame->file);
    enum fg_source_match match = FG_SOURCE_DIFFERS;
    if (fg_python_add_string(python, &file, name, false) && file.length && frame->file[0] != '<') {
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
    const struct fg_python_layout *layout = python->layout;
    while (walk->next && walk->steps++ < LONGEST_WALK) {
        walk->frame = walk->next;
        walk->next = fg_word_at(walk->frame + layout->frame_previous, walk->stable);
        if (!runs_python(walk))
            continue;
        walk->code = fg_word_at(walk->frame + layout->frame_code, walk->stable) &
                     ~(uintptr_t)REFERENCE_TAG_BITS;
        if (!fg_python_has_type(python, walk->code, python->code_type, walk->stable))
            return false;

        struct fg_text file = FG_TEXT(frame->file);
        if (!fg_python_add_string(python, &file,
                                  fg_word_at(walk->code + layout->code_file, walk->stable),
                                  walk->stable))
            continue;
        if (!layout_is_proven && python == &fg_python)
            layout_is_proven = true;
        /* From 3.13 a frame of the interpreter's own, "__init__", lies under a constructor. */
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
    const struct fg_python_layout *layout = python->layout;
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

void fg_python_complete(const struct fg_python_walk *walk, struct fg_frame *frame)
{
    const struct fg_python_layout *layout = python->layout;
    read_function_name(walk, frame);
    const uintptr_t bytes = fg_word_at(walk->code + layout->code_lines, walk->stable);
    const struct fg_line_table table = {
        .format = layout->lines,
        .bytes = bytes + layout->object_size + 16,
        .size = bytes ? fg_word_at(bytes + layout->object_size, walk->stable) : 0,
        .first_line = fg_int_at(walk->code + layout->code_first_line, walk->stable),
        .stable = walk->stable,
    };
    const int line = fg_python_line_at(&table, instruction_offset(walk));
    frame->line = line > 0 ? line : 0;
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
    const bool is_other_build = !layout_is_proven && walk.next && !fg_python_step(&walk, &frame);
    if (!fg_python.start || (fg_python.layout && !is_other_build))
        return NULL;
    static char sentence[192];
    struct fg_text text = FG_TEXT(sentence);
    fg_text_add(&text, "no Python stack");
    fg_text_add(&text, fg_python.has_unknown_fork_exec ? ", and no spawning of subprocesses" : "");
    fg_text_add(&text, ": this forkguard does not know ");
    fg_text_add(&text, is_other_build ? "this build of Python " : "Python ");
    fg_text_add(&text, fg_python.version);
    fg_text_add(&text, fg_python.minor > FG_PY_NEWEST_MINOR ? "; upgrade forkguard" : "");
    return sentence;
}

uint64_t fg_python_stack_hash(uintptr_t thread, enum fg_grain grain)
{
    uint64_t hash = 0;
    struct fg_python_walk walk = fg_python_walk(thread);
    while (walk.steps < MOST_HASHED_FRAMES && fg_python_step(&walk, &frame)) {
        if (grain == FG_BY_LINE)
            fg_python_complete(&walk, &frame);
        const int64_t position = grain == FG_BY_LINE ? frame.line : instruction_offset(&walk);
        hash = fg_hash_number(fg_hash_number(hash, walk.code), (uint64_t)position);
    }
    return hash;
}

void fg_python_stack_write(uintptr_t thread, struct fg_text *json)
{
    fg_python_stack_write_inner(thread, FG_MAX_PYTHON_FRAMES, json);
}

void fg_python_stack_write_inner(uintptr_t thread, int most_frames, struct fg_text *json)
{
    struct fg_python_walk walk = fg_python_walk(thread);
    int64_t written = 0, omitted = 0;

    fg_json_open(json, "python_stack", '[');
    while (fg_python_step(&walk, &frame)) {
        if (written == most_frames || fg_text_room(json) < json->size / 2) {
            omitted++;
            continue;
        }
        fg_python_complete(&walk, &frame);
        fg_frame_write(&frame, NULL, json);
        written++;
    }
    fg_json_close(json, ']');
    fg_json_number(json, "omitted_python_frames", omitted);
}
