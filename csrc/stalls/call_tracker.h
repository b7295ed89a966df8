/* Tracks the calls in which this process can wait for other ranks: each thread's current call, and
 * its last few finished ones.
 *
 * Entering and leaving a call only store into the thread's own slot, and read no clock. The
 * watchdog times a call by how long it sees the slot unchanged. */
#pragma once

#include "base/json.h"
#include "base/system.h"

#define FG_MAX_CALL_SLOTS 64
#define FG_CALLS_PER_SLOT 4

/* Mirrored in forkguard/_job/collectives/recorder.py. */
enum fg_call_kind {
    FG_COLLECTIVE,
    FG_MESSAGE, /* a send, a receive, or a wait for one */
    FG_START,
    FG_SHUTDOWN
};

struct fg_call {
    const char *name; /* never freed */
    uint64_t group;   /* its id, or 0 */
    int64_t number;   /* among the group's collectives, from 1; or 0 */
    int peer;         /* a rank of the group, or negative */
    uint16_t site;
    uint8_t kind;
};

struct fg_call_slot {
    _Alignas(64) uint64_t sequence; /* counts entries and exits, so it is odd during a call */
    uint64_t failed_sequence;       /* its value after the last call that ended in an error */
    uintptr_t stack_address;        /* of the current call's frame */
    pid_t thread;
    struct fg_call calls[FG_CALLS_PER_SLOT];
    char label[96]; /* the job's name for the current call's tensor */
};

extern struct fg_call_slot fg_call_slots[FG_MAX_CALL_SLOTS];

/* Set by an adapter whose library makes calls on a thread of its own, even when the job makes no
 * progress. A thread is not tracked if this is true for its first caller. */
extern bool (*fg_is_background_caller)(uintptr_t address);

/* The stack address for a call from Python's hooks, which encloses any native call. */
#define FG_OUTERMOST UINTPTR_MAX

/* Returns NULL if the call is not tracked, for example because it is nested in another. Pass the
 * result to fg_call_leave either way. */
struct fg_call_slot *fg_call_enter(struct fg_call call, uintptr_t caller, uintptr_t stack_address);
void fg_call_leave(struct fg_call_slot *slot, bool has_failed);

/* Whether this process has begun to initialise MPI, Horovod or torch.distributed. */
bool fg_calls_have_started(void);
/* The call that the slot's thread was in, or had just left, at that sequence number. */
const struct fg_call *fg_call_at(const struct fg_call_slot *slot, uint64_t sequence);
void fg_call_write(const struct fg_call *call, struct fg_text *json);
/* Adds "left": the last finished calls, newest first. Hold the lock. */
void fg_calls_write_finished(struct fg_text *json);
/* In a new child. */
void fg_calls_forget(void);
