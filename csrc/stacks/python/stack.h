/* Walks a thread's Python frames without the GIL. Hold the lock. */
#pragma once

#include "base/json.h"
#include "base/system.h"

#define FG_MAX_PYTHON_FRAMES 100

struct fg_frame {
    int line;
    char function[FG_NAME_SIZE];
    char file[FG_PATH_SIZE]; /* empty for no frame */
};

struct fg_python_walk {
    uintptr_t frame, code, next;
    size_t steps;
    bool stable;
};

/* Thread states; 0 for none. The others come newest first, so the main thread is the last. */
uintptr_t fg_python_own_thread(void);
uintptr_t fg_python_first_thread(void);
uintptr_t fg_python_next_thread(uintptr_t thread);
uintptr_t fg_python_pthread_of(uintptr_t thread);

struct fg_python_walk fg_python_walk(uintptr_t thread);

/* Moves one frame outwards and gives its file. The rest costs more, so it is a second step. */
bool fg_python_step(struct fg_python_walk *walk, struct fg_frame *frame);
void fg_python_complete(const struct fg_python_walk *walk, struct fg_frame *frame);

void fg_frame_copy(struct fg_frame *into, const struct fg_frame *frame);
void fg_frame_write(const struct fg_frame *frame, const char *key, struct fg_text *json);

/* "train.py:31", relative to the directory where the job started if the file is under it. */
void fg_frame_describe(const struct fg_frame *frame, struct fg_text *text);

/* Why this thread's Python frames cannot be read, for a message. NULL if nothing is lacking. */
const char *fg_python_explain_missing_stack(void);

enum fg_grain {
    FG_BY_LINE,
    FG_BY_INSTRUCTION,
};

/* Of the frames and where each one stands; 0 if there are none. */
uint64_t fg_python_stack_hash(uintptr_t thread, enum fg_grain grain);

void fg_python_stack_write(uintptr_t thread, struct fg_text *json);
void fg_python_stack_write_inner(uintptr_t thread, int most_frames, struct fg_text *json);
