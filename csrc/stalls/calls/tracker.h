/* Tracks the call in which each thread of this process waits for other ranks.
 *
 * Entering and leaving a call take no lock and make no system call. The watchdog times a wait by
 * how long it sees the thread's slot unchanged. */
#pragma once

#include "stalls/calls/log.h"

#define FG_MAX_CALL_SLOTS 64
#define FG_MAX_AWAITED 256 /* Their rows take about a fifth of a dump's record. */

/* Where a call comes from: its return address, and the caller's stack pointer. */
struct fg_caller {
    uintptr_t address, frame;
};
#define FG_CALLER ((struct fg_caller){FG_CALL_SITE, (uintptr_t)__builtin_dwarf_cfa()})
/* A call from Python's hooks encloses any native call. */
#define FG_PYTHON_CALLER ((struct fg_caller){0, UINTPTR_MAX})

struct fg_call_slot {
    _Alignas(64) uint64_t sequence; /* counts entries and exits, so it is odd during a call */
    uint64_t failed_sequence;       /* its value after the last call that ended in an error */
    struct fg_caller caller;
    int64_t entered_ns;
    pid_t thread;
    bool is_main;
    struct fg_call call; /* the current call, or else the last one */
    char label[96];      /* the job's name for the current call's tensor */

    /* Polls that found nothing, and the time in them and in the shortest gaps between them. */
    uint64_t polls;
    int64_t polling_ns, polled_ns;
    /* A recent poll. The thread fills it in only while has_poll is false, and the watchdog reads it
     * only while that is true, so a loop of different polls never shows a mix of two. */
    struct fg_call poll;
    bool has_poll;

    /* A ring of the requests of the current call, or of the polls since the last one. Polls only
     * add to it, since the watchdog may read it at any point of their loop. See requests.h. */
    uint64_t request_count, requests[FG_MAX_AWAITED];
};

extern struct fg_call_slot *fg_call_slots; /* NULL until the first call */

/* Set by an adapter whose library makes calls on a thread of its own, even when the job makes no
 * progress. A thread is not tracked if this is true for its first caller. */
extern bool (*fg_is_background_caller)(uintptr_t address);

/* Only the outermost call counts: a profiler or the library itself makes the inner ones. */
bool fg_call_is_nested(struct fg_caller caller);
/* NULL if the call is nested or the thread is not tracked. */
struct fg_call_slot *fg_call_slot_for(struct fg_caller caller);

/* These do nothing for a NULL slot. */

/* Gives the call its site, and logs it. */
void fg_call_post(struct fg_call_slot *slot, struct fg_call *call, struct fg_caller caller);
/* Starts a wait in the call, which need not be in the log. */
void fg_call_enter(struct fg_call_slot *slot, const struct fg_call *call, struct fg_caller caller);
void fg_call_leave(struct fg_call_slot *slot, bool has_failed);

/* For a call that ends when it returns: the first posts and enters it, the second finishes it. */
struct fg_call_slot *fg_call_begin(struct fg_call call, struct fg_caller caller);
void fg_call_end(struct fg_call_slot *slot, bool has_failed);

/* Around a call that only tests whether a wait is over. A loop of them counts as a wait. */
void fg_poll_begin(struct fg_call_slot *slot, const struct fg_call *call, struct fg_caller caller);
void fg_poll_end(struct fg_call_slot *slot, bool is_over);

/* Adds a request to those of the current call or loop of polls, unless it has finished. */
void fg_call_await(struct fg_call_slot *slot, uint64_t handle);

/* Lists the unfinished calls of the slot's requests from "first" on, each once, oldest first. */
size_t fg_call_list_awaited(const struct fg_call_slot *slot, uint64_t first,
                            const struct fg_call *calls[FG_MAX_AWAITED]);

/* Counters of the progress that enters no slot. */
extern struct fg_untracked_progress {
    uint64_t calls, gpu_syncs;
} fg_untracked_progress;

/* Whether this process has begun to initialise a library that calls other ranks. */
bool fg_calls_have_started(void);
/* The framework whose hooks make the calls, such as "torch", or NULL. */
extern const char *fg_framework;
/* In a new child. */
void fg_calls_forget(void);
