/* The log of this process's calls to other ranks. Every source of calls writes to it, and
 * forkguard/diagnosis/calls/ compares the ranks' logs. Adding to it needs no lock. */
#pragma once

#include "base/json.h"
#include "base/system.h"

/* Mirrored in forkguard/_job/collectives/recorder.py. */
enum fg_call_kind {
    FG_COLLECTIVE,
    FG_START,
    FG_SHUTDOWN,
    FG_SEND,
    FG_RECEIVE,
    FG_LOCK,    /* on a window of MPI's */
    FG_MESSAGE, /* any other wait for a message or a request */
    /* These two wait for calls that the process has enqueued earlier. */
    FG_OWN_CALLS,
    FG_GPU
};

enum fg_call_state {
    FG_ENQUEUED,
    FG_DONE,
    FG_CALL_FAILED,
    FG_END_UNSEEN /* as for a call that is enqueued on a GPU */
};

struct fg_call {
    const char *name; /* Neither string is ever freed. */
    const char *type; /* NULL unless every member must pass this type and count */
    uint64_t group;   /* its id, or 0 */
    /* From 1, among the group's collectives, or the messages to or from this peer. 0 if unknown. */
    int64_t number;
    int64_t count;
    uint64_t ticket; /* its place in the log, or 0 */
    int peer;        /* a rank of the group: the other side, or the root. Negative for none. */
    int tag;         /* of a send or a receive; negative for any */
    uint16_t site;
    uint8_t kind, state;
};

/* Idempotent. Hold the lock. */
void fg_log_create(void);
/* Sets the call's ticket. */
void fg_log_add(struct fg_call *call);
void fg_log_finish(uint64_t ticket, bool has_failed);
/* The calls that the GPU has are less likely to be the ones that it is stuck in, from here on. */
void fg_log_note_gpu_sync(void);

const char *fg_call_kind_name(enum fg_call_kind kind);
/* One element of an array of calls. Hold the lock, as for the next two. */
void fg_call_write_row(const struct fg_call *call, struct fg_text *json);
/* Adds "calls": this many of the newest, and as many of the oldest that have not finished. */
void fg_log_write(size_t count, struct fg_text *json);
/* Adds "first_calls": the first collective of each line, type and group. */
void fg_log_write_firsts(struct fg_text *json);

/* Set by an adapter whose library keeps a log of its own. It adds "recorded_calls". */
extern void (*fg_write_recorded_calls)(size_t count, struct fg_text *json);

/* For a new group that has the id of an earlier one, whose calls then lose their numbers. */
void fg_log_forget_group(uint64_t group);
/* In a new child. */
void fg_log_forget(void);
