/* Measures whether this process and its descendants are doing any work. */
#pragma once

#include "base/system.h"

/* Ordered from the least progress to the most. */
enum fg_activity {
    FG_STILL_MEASURING,
    FG_IDLE,
    FG_SPINNING, /* using CPU inside a single native call from Python */
    FG_SLEEPING, /* in one sleep that ends soon */
    FG_COMPUTING,
    FG_TRANSFERRING, /* reading or writing in bulk */
    FG_CALLING       /* entering and leaving collectives */
};

#define FG_ACTIVITY_WINDOW_MS 500
#define FG_ACTIVITY_INTERVAL_MS 100

/* Call once per interval. Returns FG_STILL_MEASURING until the end of each window. */
enum fg_activity fg_activity_sample(int64_t now_ms, int64_t last_call_ms);
void fg_activity_reset(void);
const char *fg_activity_name(enum fg_activity activity);
/* The main thread's CPU time, which does not change until the thread is woken. */
int64_t fg_main_thread_cpu_ns(void);

/* Threads that start between these two calls belong to MPI or Horovod. They poll even in a hung
 * job, so their work is not counted. */
void fg_activity_before_start(void);
void fg_activity_after_start(void);
