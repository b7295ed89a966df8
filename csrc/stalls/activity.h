/* Whether this process and its descendants are getting on with anything. */
#pragma once

#include "base/system.h"

/* From the least sign of life to the most. */
enum fg_activity {
    FG_STILL_MEASURING,
    FG_IDLE,
    FG_SPINNING, /* burning CPU inside one call from Python */
    FG_SLEEPING, /* in one sleep that ends soon */
    FG_COMPUTING,
    FG_TRANSFERRING, /* reading or writing in bulk */
    FG_CALLING       /* entering and leaving collectives */
};

#define FG_ACTIVITY_WINDOW_MS 500
#define FG_ACTIVITY_PAUSE_MS 100

/* The watchdog calls this after each pause. It gives a verdict for each window. */
enum fg_activity fg_activity_sample(int64_t now_ms);
void fg_activity_restart(void);
const char *fg_activity_name(enum fg_activity activity);
/* For how long a rank that others wait for counts as slow rather than stuck. */
int64_t fg_activity_patience_ms(enum fg_activity activity);
/* The main thread's CPU time, which stands still for as long as it is not woken. */
int64_t fg_main_thread_nanoseconds(void);

/* The threads that appear between these two serve MPI or Horovod, and poll even in a hung job. */
void fg_activity_before_start(void);
void fg_activity_after_start(void);
