/* The small files in OUT/.live/RUN/ through which a run's watchdogs, `forkguard run` and
 * `forkguard stacks` communicate. Each read opens the file again, or NFS would not show a change.
 * Hold the lock. */
#pragma once

#include "base/system.h"

/* Creates the files that will be polled, because NFS caches for a long time that one is missing. */
void fg_control_files_create(void);
/* Whether they have been deleted since this process began. */
bool fg_control_files_are_deleted(void);

/* Mirrored in forkguard/diagnosis/stalls/control_files.py. */
enum fg_phase {
    FG_NO_STALL,
    FG_STALLED,
    FG_KILLING /* by --kill-on-stall */
};

/* A rank that has waited for the limit writes this, and every rank then dumps its stacks. */
struct fg_announcement {
    int64_t stall; /* counts the run's stalls, from 1 */
    enum fg_phase phase;
    int rank;          /* that wrote it, or -1 */
    int64_t waited_ms; /* by that rank, until then */
    int64_t group;     /* the short id of the group that it waits in, or -1 */
};

/* Leaves "announcement" unchanged if the file is unreadable, older, or from another launch. */
void fg_announcement_read(struct fg_announcement *announcement);
void fg_announcement_write(const struct fg_announcement *announcement);
/* Raises "stall" past the numbers of other launches. Only one rank gets true for each number. */
bool fg_stall_number_claim(int64_t *stall);

/* Each of these files holds a stamp, a number that changes: */
#define FG_REQUEST_FILE "ask"          /* with each request for stacks */
#define FG_BUSY_FILE "busy-"           /* while a missing rank delays --kill-on-stall */
#define FG_HEARTBEAT_FILE "heartbeat-" /* while the rank that announced a stall is waiting */
int64_t fg_stamp_read(const char *name);
/* The stamp is odd if, and only if, its writer is about to dump. */
void fg_stamp_update(const char *name, bool is_dumping);

/* The registry has a file for each rank that has a watchdog. */
void fg_registry_add(int rank);
/* The process that last registered as that rank, or -1. */
pid_t fg_registry_pid(int rank);
/* False if some ranks do not share the directory, or have not started yet. */
bool fg_registry_is_complete(void);

/* Whether `forkguard run` is waiting outside the launcher and reading this directory. */
bool fg_has_supervisor(void);
