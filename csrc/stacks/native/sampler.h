/* Samples the registers and stacks of this process's running threads. The caller holds the lock. */
#pragma once

#include "stacks/native/unwinder.h"

#define FG_MAX_SAMPLES 32

struct fg_sample {
    struct fg_registers registers;
    struct fg_stack_copy stack;
};

/* Takes about 500 ms at most. Takes no samples if the job handles, ignores or blocks SIGURG. */
void fg_samples_take(const pid_t *threads, size_t count);

/* From the last fg_samples_take, or NULL. */
const struct fg_sample *fg_sample_of(pid_t thread);
