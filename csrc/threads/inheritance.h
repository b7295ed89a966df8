/* What a child knows of the fork that made it, if that fork was armed. Another process can read
 * it, together with the child's table of threads. */
#pragma once

#include "output/sites.h"
#include "threads/table.h"

struct fg_inheritance {
    size_t layout;     /* differs between releases that cannot read each other's */
    pid_t pid, parent; /* as the child sees them; 0 unless it is such a child */
    int rank;
    int64_t forked_ms;
    const struct fg_thread_table *table;
    /* The fork's site, in the child's memory. */
    const struct fg_site_details *details;
    const char *record;
    size_t record_length;
};

/* Call in the child of an armed fork. Needs no lock. */
void fg_inheritance_begin(const struct fg_site *site);

/* This process's, or NULL. Needs no lock, and is safe in the child of a vfork. */
const struct fg_inheritance *fg_inheritance_own(void);

/* The open target's, with a copy of its table, or NULL. Valid until the next call. Hold the lock.
 */
const struct fg_inheritance *fg_inheritance_of_target(void);

/* How many lost threads each start has. Hold the lock; valid until the next call. */
const uint16_t *fg_inheritance_count_lost(const struct fg_inheritance *child);

/* The start that is the most to blame for this runtime's lost threads, or -1 if it lost none. */
int fg_inheritance_find_start(const struct fg_inheritance *child, const char *runtime);
