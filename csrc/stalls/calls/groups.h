/* The sets of ranks that this process makes collective calls in: communicators, MPI's windows and
 * files, Horovod's process sets and torch's process groups. */
#pragma once

#include "base/json.h"

#define FG_WORLD_GROUP 1
/* For a call whose other members are unknown, so that no rank is blamed. A call with no group at
 * all is taken to involve every rank. */
#define FG_UNKNOWN_GROUP 2

struct fg_group {
    uint64_t handle; /* local to this process; 0 in a free entry */
    uint64_t id;     /* the same in all of its members */
    int size, rank;
    int first_peer; /* In an intercommunicator, peer 0 is the remote group's first rank. */
    bool is_intercommunicator;
    bool is_on_gpu;
    bool is_inner; /* torch made it for one of its own groups. */
    uint16_t site; /* of the call that made it */
    int64_t calls; /* the collectives that this process has entered */
    char name[48];
    uint64_t recorder_key; /* identifies it in torch's flight recorder, or 0 */
    int64_t created_us;    /* The recorder's older entries are of an earlier group of that name. */
};

/* NULL for a group that has not been added. Needs no lock. */
struct fg_group *fg_group_of(uint64_t handle);

/* These three take the lock. fg_group_add returns NULL if there is no memory. */
struct fg_group *fg_group_add(struct fg_group group);
/* Does nothing if another thread has already reused the handle for a group with another id. */
void fg_group_remove(uint64_t handle, uint64_t id);
/* Returns the next free id after "first", a hash of the members. Groups with the same members get
 * matching ids on every rank, provided that each rank first sees them in the same order. */
uint64_t fg_group_next_id(uint64_t first);

/* NULL if there is none. Hold the lock. */
struct fg_group *fg_group_with_recorder_key(uint64_t key);

/* A record has room for a few hundred groups, so two come first, given by their short ids: the one
 * that this rank waits in, and the one that the stall was announced for. Hold the lock. */
void fg_groups_write(int64_t awaited, int64_t announced, struct fg_text *json);
/* The form of an id in records and control files: exact as a JSON number, and -1 for none. */
int64_t fg_group_short_id(uint64_t id);
void fg_groups_forget(void);
