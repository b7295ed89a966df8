/* What Horovod's library shows of a stall. Inside a TensorFlow graph no Python runs, so its own
 * warning is the only sign. */
#pragma once

#include "loader/objects.h"

struct fg_horovod_warning {
    int64_t first_ms, last_ms; /* of the present series; 0 without one */
    int64_t period_ms;         /* between two warnings of a series */
    bool is_our_period;        /* We shortened it, so a warning may come before the limit. */
    bool is_fatal;             /* Horovod is shutting the job down. */
    char text[1024];           /* a line for each missing rank, with what it is missing from */
};

/* Hold the lock. */
extern struct fg_horovod_warning fg_horovod_warning;

/* For each new object, under --stall-after. Hold the lock. */
void fg_horovod_consider(const struct fg_object *object, const struct fg_object *before_new);
/* Follows that, without the lock: makes Horovod look for stalls often enough. */
void fg_horovod_prepare(void);
bool fg_horovod_holds(uintptr_t address);
