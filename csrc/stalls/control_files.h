/* How the watchdogs of a run reach each other, and how `forkguard stacks` reaches them: by small
 * files beside the records. Each is opened anew for every look, which NFS needs to show a change.
 * Hold the lock. */
#pragma once

#include "base/system.h"

enum fg_phase {
    FG_QUIET,
    FG_RINGING,
    FG_ENDING /* --kill-on-stall has decided. */
};

struct fg_bell {
    int64_t stall; /* counts the run's stalls, from 1 */
    enum fg_phase phase;
    int rank;          /* that rang, or -1 */
    int64_t waited_ms; /* by that rank, when it rang */
    int64_t group;     /* the short id of the one that it waits in, or -1 */
};

/* Makes the files that will be polled: NFS remembers for long that a file was missing. */
void fg_bell_prepare(void);
/* Leaves "bell" alone if the file cannot be read. */
void fg_bell_read(struct fg_bell *bell);
void fg_bell_write(const struct fg_bell *bell);
/* Raises "stall" to a number that no other launch has. Of the ranks that try for it, one gets it.
 */
bool fg_bell_claim(int64_t *stall);

/* These hold a number that changes: */
#define FG_ASK_FILE "ask"    /* with each request for stacks */
#define FG_BUSY_FILE "busy-" /* while a missing rank is slow rather than stuck */
#define FG_BEAT_FILE "beat-" /* while the rank that rang is waiting */
int64_t fg_token_read(const char *name);
void fg_token_write(const char *name, int64_t token);

/* The roll of the watched ranks. */
void fg_roll_sign(int rank);
/* The process that signed last for that rank, or -1. */
pid_t fg_roll_signer(int rank);
/* False where the ranks do not all share the directory. */
bool fg_roll_is_complete(int world_size);
/* Whether `forkguard run` waits outside the launcher, and reads this directory. */
bool fg_roll_has_supervisor(void);

/* Whether somebody has deleted these files since the process began. */
bool fg_bell_is_lost(void);
