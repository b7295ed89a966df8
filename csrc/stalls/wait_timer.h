/* Times this process's waits for other ranks. */
#pragma once

#include "stalls/calls/tracker.h"

/* A shorter stay in a call is no wait. */
#define FG_SHORTEST_WAIT_MS 500

struct fg_call_wait {
    struct fg_call call;
    const struct fg_call_slot *slot; /* NULL for a wait that only the native stack shows */
    uint64_t id;                     /* differs from the next wait's; 0 if there is no wait */
    uint64_t sequence;               /* the slot's */
    pid_t thread;
    int64_t since_ms;
    uint64_t first_request; /* The slot's earlier requests were polled before this wait. */
};

struct fg_waits {
    struct fg_call_wait current;
    bool has_made_calls;
    bool is_on_gpu;          /* The current wait is inside CUDA, where work cannot be seen. */
    pid_t caller;            /* the thread that makes the job's calls, or else the main one */
    uint64_t position;       /* a hash of where that is in Python; 0 for none */
    int64_t quiet_since_ms;  /* when a call was last entered or left */
    int64_t asleep_since_ms; /* when the main thread last ran */

    /* Private to wait_timer.c. */
    struct fg_slot_timer {
        uint64_t sequence, polls, first_request;
        int64_t since_ms, polling_since_ms, polled_ms, polling_ns, cpu_ns;
        struct fg_call poll;
    } slots[FG_MAX_CALL_SLOTS];
    struct fg_untracked_progress untracked;
    int64_t updated_ms, main_cpu_ns, caller_cpu_ns, still_since_ms, next_look_ms;
    bool is_caller_chosen;
    struct fg_call_wait native;
};

/* For the watchdog, at every tick. Time spent suspended counts towards no wait. Hold the lock. */
void fg_waits_update(struct fg_waits *waits, int64_t now_ms, int64_t suspended_ms);
/* Whether the thread is in a wait, where spinning is no work. */
bool fg_waits_include(const struct fg_waits *waits, pid_t thread);

/* Of a wait, or of the stall that it caused. */
enum fg_outcome {
    FG_STILL_WAITING,
    FG_CLEARED,
    FG_FAILED, /* The call ended in an error, for example because a peer died. */
    FG_KILLED
};
enum fg_outcome fg_wait_outcome(const struct fg_waits *waits, const struct fg_call_wait *wait);

/* It does not change until the thread is woken. */
int64_t fg_thread_cpu_ns(pid_t thread);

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
