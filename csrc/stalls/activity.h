/* Measures whether any thread of this process, or of its descendants, is doing work. The watchdog
 * samples only while the process makes no calls. Hold the lock. */
#pragma once

#include "stalls/wait_timer.h"

/* When each was last seen, or 0. */
struct fg_activity {
    int64_t data_ms;       /* reading or writing in bulk */
    int64_t computing_ms;  /* also on a GPU, or waiting for a disk */
    int64_t spinning_ms;   /* using CPU inside a single native call from Python */
    int64_t long_sleep_ms; /* The thread that makes the calls, or its child, is in one sleep. */
    int64_t sleep_ms;      /* Any thread is in a sleep. Both count only sleeps that end soon. */
    int64_t moved_ms;      /* The thread that makes the calls has come to rest at another line. */
    int64_t sampled_ms;
    bool has_watched_descendants; /* They speak for themselves, so they are not measured. */
};

/* Compares with the previous sample, unless "is_first". */
void fg_activity_sample(struct fg_activity *activity, const struct fg_waits *waits, int64_t now_ms,
                        bool is_first);
