/* The sets of ranks that this process makes collective calls in: MPI's communicators, Horovod's
 * process sets and torch's process groups. */
#pragma once

#include "json.h"

#define FG_WORLD_GROUP 1

struct fg_group {
    uint64_t handle; /* as this process knows it; 0 in a free entry */
    uint64_t id;     /* the same in all of its members */
    int size, rank;
    int64_t calls; /* that this process has entered */
};

/* NULL for a group that we did not see being made. Needs no lock. */
struct fg_group *fg_group_of(uint64_t handle);
/* These take the lock. */
void fg_group_add(struct fg_group group);
void fg_group_remove(uint64_t handle);
/* Hold the lock. */
void fg_groups_write(struct fg_text *json);
void fg_group_write_id(struct fg_text *json, const char *key, uint64_t id);
void fg_groups_forget(void);
