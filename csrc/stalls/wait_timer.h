/* Times this process's waits for other ranks. */
#pragma once

#include "stalls/call_tracker.h"

struct fg_call_wait {
    struct fg_call call;
    const struct fg_call_slot *slot; /* NULL for a wait in torch's native code */
    uint64_t id;                     /* differs from the next wait's; 0 if there is no wait */
    int64_t since_ms;
};

struct fg_waits {
    struct fg_call_wait current;
    bool has_made_calls;
    int64_t quiet_since_ms;  /* when a call was last entered or left */
    int64_t asleep_since_ms; /* when the main thread last ran */

    /* Private to wait_timer.c. */
    struct {
        uint64_t sequence;
        int64_t since_ms;
    } slots[FG_MAX_CALL_SLOTS];
    int64_t main_cpu_ns;
    bool is_sleep_examined;
    const char *native_call; /* that the main thread sleeps in; NULL if it waits for no rank */
};

/* For the watchdog, at every tick. Time spent suspended counts towards no wait. */
void fg_waits_update(struct fg_waits *waits, int64_t now_ms, int64_t suspended_ms);

/* Of a wait, or of the stall that it caused. */
enum fg_outcome {
    FG_STILL_WAITING,
    FG_CLEARED,
    FG_FAILED, /* The call ended in an error, for example because a peer died. */
    FG_KILLED
};
enum fg_outcome fg_wait_outcome(const struct fg_call_wait *wait);

/* A library's own stall warnings, filled in by its adapter. They are the only sign of a stall in
 * code that makes no tracked call, such as a TensorFlow graph. Hold the lock. */
extern struct fg_library_warning {
    int64_t first_ms, last_ms; /* of the current series; first_ms is 0 if there is none */
    int64_t period_ms;         /* between two warnings of a series */
    bool is_period_shortened;  /* by forkguard, so a warning can come before the limit */
    bool is_fatal;             /* The library is shutting the job down. */
    const char *library;
    char missing[1024]; /* one line for each missing rank, with the tensors that it has not sent */
} fg_library_warning;
