/* The small files in OUT/.live/RUN/ through which a run's watchdogs, `forkguard run` and
 * `forkguard stacks` communicate. Each read opens the file again, or NFS would not show a change.
 * Hold the lock. */
#pragma once

#include "base/system.h"

/* Creates the files that will be polled, because NFS caches for a long time that one is missing. */
void fg_control_files_create(void);
/* As it was then: a singleton MPI_Init sets the variables of another launcher. */
int64_t fg_control_files_launch(void);
/* True if an announcement or a request may have been written since the last call. The processes of
 * a host share one request a second to the file server for this. */
bool fg_control_files_have_changed(void);

/* Mirrored in forkguard/diagnosis/stalls/control_files.py. */
enum fg_phase {
    FG_NO_STALL,
    FG_STALLED,
    FG_KILLING,   /* by --kill-on-stall */
    FG_RESTARTING /* the same, under a launcher that starts the ranks again */
};

/* A rank that has waited for the limit writes this, and every rank then dumps its stacks. */
struct fg_announcement {
    int64_t stall; /* counts the run's stalls, from 1 */
    enum fg_phase phase;
    int rank;          /* that wrote it, or -1 */
    int64_t waited_ms; /* by that rank, until then */
    int64_t group;     /* the short id of the group that it waits in, or -1 */
    bool is_merged;    /* One process prints the report, so the ranks do not print their parts. */
};

/* Leaves "announcement" unchanged if the file is unreadable, older, or from another launch. */
void fg_announcement_read(struct fg_announcement *announcement);
void fg_announcement_write(const struct fg_announcement *announcement);
/* Raises "stall" past the numbers of other launches. Only one rank gets true for each number. */
bool fg_stall_number_claim(int64_t *stall);
/* Only the first rank of a launch to be told to stop gets true. */
bool fg_stop_claim(void);

/* Each of these files holds a stamp, a number that changes: */
enum fg_stamp {
    FG_CHANGES_STAMP,   /* with each announcement and each request */
    FG_REQUEST_STAMP,   /* with each request for stacks */
    FG_IDLE_STAMP,      /* when a process finds that it makes no progress */
    FG_DATA_STAMP,      /* during a stall, while any rank moves data */
    FG_WORK_STAMP,      /* ... or may be working */
    FG_HEARTBEAT_STAMP, /* while the rank that announced a stall is waiting */
    FG_EXPECTED_STAMP,  /* while any rank is in expect_wait() */
    FG_STAMP_COUNT
};
int64_t fg_stamp_read(enum fg_stamp stamp);
/* Returns the new value. */
int64_t fg_stamp_update(enum fg_stamp stamp);

/* What a rank leaves for the one that decides on the kill, once it has dumped and voted. */
struct fg_answer_to_stall {
    int64_t stall; /* the latest that it has answered; FG_EVERY_STALL once it has exited */
    int64_t gpu_calls;
    uint32_t gpu_balance;
    bool is_on_gpu;
};
#define FG_EVERY_STALL INT32_MAX
void fg_answer_write(int rank, const struct fg_answer_to_stall *answer);
struct fg_answer_to_stall fg_answer_read(int rank);

/* The registry has a file for each rank that has a watchdog. */
void fg_registry_add(int rank);
/* The process that last registered as that rank, or -1. */
pid_t fg_registry_pid(int rank);
/* False if some ranks do not share the directory, or have not started yet. */
bool fg_registry_is_complete(void);

/* Whether `forkguard run` is waiting outside the launcher and reading this directory. */
bool fg_has_supervisor(void);
