/* Logs one call of MPI's, and tracks the wait in it. calls.c describes each function. */
#pragma once

#include "loader/divert.h"
#include "stalls/calls/tracker.h"

/* Every argument of these functions is an integer or a pointer, and none has more than twelve.
 * Passing on more arguments than the caller gave is harmless. */
#define FG_MPI_PARAMETERS                                                                          \
    fg_word a, fg_word b, fg_word c, fg_word d, fg_word e, fg_word f, fg_word g, fg_word h,        \
        fg_word i, fg_word j, fg_word k, fg_word l

enum fg_mpi_action {
    FG_MPI_CALL,     /* It waits until it is done, or else returns a request. */
    FG_MPI_PROBE,    /* It waits for a message, and leaves it in place. */
    FG_MPI_EXCHANGE, /* It sends and receives. */
    FG_MPI_PREPARE,  /* It returns a persistent request, */
    FG_MPI_RESTART,  /* which this starts. */
    FG_MPI_COMPLETE, /* It waits for requests, or tests them. */
    FG_MPI_DISCARD,  /* It frees a request. */
    FG_MPI_LOCK,     /* These three are a passive epoch on a window. */
    FG_MPI_FLUSH,
    FG_MPI_UNLOCK,
    FG_MPI_NAME
};

enum fg_mpi_handle {
    FG_MPI_COMMUNICATOR,
    FG_MPI_WINDOW,
    FG_MPI_FILE
};

struct fg_mpi_function {
    char name[34];
    uint8_t action, kind;
    uint8_t on, makes; /* the kinds of handle at "group" and at "created" */
    bool frees_group;  /* The argument points to the handle. */
    bool has_unknown_members;
    bool is_duplicate; /* The new group has the members of the old, and may not be usable yet. */
    bool completes_all;

    /* Positions of arguments, from 1; or 0. The type follows the count. */
    uint8_t group, peer, tag, count, created;
    uint8_t send_peer, send_tag;
    uint8_t request, request_count;
    uint8_t flag; /* The call is a poll, and stores here whether it found something. */
};

/* A wrapper fills this in and jumps to fg_mpi_track, with the arguments left where they are. */
extern FG_THREAD_LOCAL struct fg_mpi_entry {
    const struct fg_mpi_function *function;
    int (*real)(FG_MPI_PARAMETERS);
    bool has_large_counts;
    struct fg_caller caller;
} fg_mpi_entry;

int fg_mpi_track(FG_MPI_PARAMETERS);
