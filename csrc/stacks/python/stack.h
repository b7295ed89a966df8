/* Walks a thread's Python frames without the GIL. The caller holds the lock. */
#pragma once

#include "base/json.h"
#include "base/system.h"
#include "stacks/python/versions.h"

#define FG_MAX_PYTHON_FRAMES 100

struct fg_frame {
    int line;
    char function[FG_NAME_SIZE];
    char file[FG_PATH_SIZE]; /* empty for no frame */
};

struct fg_python_walk {
    const struct fg_python_layout *layout;
    uintptr_t frame, code, next;
    size_t steps;
    bool stable;
};

/* This thread's PyThreadState, or 0. Needs no lock. */
uintptr_t fg_python_own_thread(void);

struct fg_python_walk fg_python_walk(uintptr_t thread);

/* Steps to the next outer frame and reads its file name. The function name and the line number
 * cost more, so fg_python_read_position reads them on demand. */
bool fg_python_step(struct fg_python_walk *walk, struct fg_frame *frame);
void fg_python_read_position(const struct fg_python_walk *walk, struct fg_frame *frame);

/* Whether this thread's innermost frame is of a function with this name. */
bool fg_python_is_in(const char *function);

void fg_frame_copy(struct fg_frame *into, const struct fg_frame *frame);
void fg_frame_write(const struct fg_frame *frame, const char *key, struct fg_text *json);

/* "train.py:31", relative to the directory where the job started if the file is under it. */
void fg_frame_describe(const struct fg_frame *frame, struct fg_text *text);

/* A sentence that says why this Python's frames cannot be read, or NULL if they can. */
const char *fg_python_explain_missing_stack(void);

/* Hashes each frame's code with its line, or else with its instruction. 0 without frames. */
uint64_t fg_python_stack_hash(uintptr_t thread, bool by_line);

/* Hashes this thread's innermost frames with no lock and no system call, for hot paths. The
 * frames are left out until a walk has verified the layout. */
uint64_t fg_python_quick_hash(uint64_t seed, int max_frames);

void fg_python_stack_write_inner(uintptr_t thread, int max_frames, struct fg_text *json);
