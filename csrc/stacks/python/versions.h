/* The offsets of the CPython fields that a stack trace needs, for each version.
 *
 * The C API needs the GIL and allocates, and a fork may allow neither, so the shim reads frames
 * itself. The offsets are the same on x86-64 and aarch64. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum fg_line_format {
    FG_LINES_LNOTAB,    /* to 3.9 */
    FG_LINES_RANGES,    /* 3.10 */
    FG_LINES_LOCATIONS, /* from 3.11 */
};

#define FG_PY_THREAD_NEXT 8
#define FG_PY_FIRST_NATIVE_OWNER 3 /* Frames with this owner or above are C entry frames. */
#define FG_PY_CODE_IS_NESTED 0x10
#define FG_PY_DICT_KEYS 16 /* These two offsets start after the object's header. */
#define FG_PY_DICT_VALUES 24
#define FG_PY_KEYS_WITH_HASHES 0

/* A dict's keys, up to 3.10 and from 3.11. The entries follow the indices. */
struct fg_python_old_keys {
    int64_t references, index_count;
    uintptr_t lookup;
    int64_t usable, count;
    char indices[];
};
struct fg_python_keys {
    int64_t references;
    uint8_t log2_index_count, log2_index_bytes, kind;
    int64_t usable, count;
    char indices[];
};

struct fg_python_layout {
    uint8_t minor;
    bool free_threaded;
    enum fg_line_format lines;

    uint8_t object_size; /* The type is an object's last word; a length follows it. */
    uint8_t thread_id, thread_frame;
    int8_t cframe_frame; /* -1 where thread_frame points straight at the frame */
    uint8_t frame_previous, frame_code, frame_globals, frame_instruction;
    uint8_t frame_owner;                   /* 0 before 3.11 */
    uint8_t frame_copy_index, code_copies; /* 0 unless each thread has its own bytecode */
    uint8_t code_file, code_name, code_flags, code_first_line, code_lines;
    uint8_t code_instructions; /* 0 where a frame holds an index, not a pointer */
    uint8_t ascii_size, unicode_size, unicode_kind_shift;
};

/* NULL for a version that is not in the table. */
const struct fg_python_layout *fg_python_layout_of(int minor, bool free_threaded);
int fg_python_newest_minor(void);

/* The parameters of _posixsubprocess.fork_exec, separated by commas. */
const char *fg_python_fork_exec_parameters(int minor);
