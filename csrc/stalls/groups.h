/* The sets of ranks that this process makes collective calls in: MPI's communicators, Horovod's
 * process sets and torch's process groups. */
#pragma once

#include "base/json.h"

#define FG_WORLD_GROUP 1
/* For a call whose other members we cannot name. Only the ranks that wait in it list this group, so
 * it blames nobody, whereas a call with no group counts as the whole world's. */
#define FG_UNKNOWN_GROUP 2

struct fg_group {
    uint64_t handle; /* as this process knows it; 0 in a free entry */
    uint64_t id;     /* the same in all of its members */
    int size, rank;
    int first_peer; /* An intercommunicator's peers count from the other side's first rank. */
    bool has_two_sides;
    int64_t calls; /* that this process has entered */
};

/* NULL for a group that has not been added. Needs no lock. */
struct fg_group *fg_group_of(uint64_t handle);

/* These take the lock. The first is NULL if there is no memory. */
struct fg_group *fg_group_add(struct fg_group group);
void fg_group_remove(uint64_t handle,
                     uint64_t id); /* unless another thread has reused the handle */
/* The next id in the series that starts at a hash of a group's members. It tells groups with the
 * same members apart, as long as every member meets them in the same order. */
uint64_t fg_group_next_id(uint64_t first);

/* Hold the lock. A record has room for some hundreds of groups, so these two come first: the one
 * that this rank waits in, and the one that the stall was announced for, by their short ids. */
void fg_groups_write(int64_t awaited, int64_t announced, struct fg_text *json);
/* An id as records and the bell have it: exact as a float, and -1 for none. */
int64_t fg_group_short_id(uint64_t id);
void fg_groups_forget(void);
