/* The calls in which this process waits for other ranks: the one that each thread is in, and the
 * last few that it left.
 *
 * Entering and leaving only store into the thread's own lane. They read no clock: the watchdog
 * times a call by how long it sees the lane unchanged. */
#pragma once

#include "base/json.h"
#include "base/system.h"

#define FG_MAX_LANES 64
#define FG_KEPT_STEPS 4

/* Mirrored in forkguard/_job/collectives/recorder.py. */
enum fg_step_kind {
    FG_COLLECTIVE,
    FG_MESSAGE, /* a send, a receive, or a wait for one */
    FG_START,
    FG_SHUTDOWN
};

struct fg_step {
    const char *name; /* never freed */
    uint64_t group;   /* its id, or 0 */
    int64_t number;   /* among the group's collectives, from 1; or 0 */
    int peer;         /* a rank of the group, or negative */
    uint16_t site;
    uint8_t kind;
};

struct fg_lane {
    _Alignas(64) uint64_t changes; /* odd while the thread is in a call */
    uint64_t failed_at;            /* the changes after the last call that ended in an error */
    uintptr_t depth;               /* of the stack, in that call */
    pid_t thread;
    struct fg_step steps[FG_KEPT_STEPS];
    char label[96]; /* the name that the job gave the call's tensor */
};

extern struct fg_lane fg_lanes[FG_MAX_LANES];

/* Python's hooks enclose native calls, whatever their depth. */
#define FG_OUTERMOST UINTPTR_MAX

/* NULL if the call is not recorded, as when it is part of another. Pass the result on to
 * fg_call_leave either way. */
struct fg_lane *fg_call_enter(struct fg_step step, uintptr_t caller, uintptr_t depth);
void fg_call_leave(struct fg_lane *lane, bool has_failed);

/* Whether this process has begun to start MPI, Horovod or torch.distributed. */
bool fg_progress_takes_part(void);
/* Rises with every call entered or left. */
uint64_t fg_calls_total(void);
/* The call that a lane was in, or had last left, after this many changes. */
const struct fg_step *fg_lane_step(const struct fg_lane *lane, uint64_t changes);
void fg_step_write(const struct fg_step *step, struct fg_text *json);
/* Adds "left": the last calls that were left, newest first. Hold the lock. */
void fg_progress_write_left(struct fg_text *json);
/* In a new child. */
void fg_calls_forget(void);
