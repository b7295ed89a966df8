/* The places that fork in this process, and how often. Hold the lock.
 *
 * A site is written out in full once. Repeats are counted, in ever larger steps, so that the file
 * stays small however long the job runs. */
#pragma once

#include "output/message.h"

struct fg_site {
    uint64_t key;
    int64_t count, written_count;
    bool is_dangerous;
    bool is_unlisted;           /* Its forks are only counted: see unlisted.h. */
    bool written_is_exact;      /* No repeat can have gone unwritten. */
    unsigned file_number;       /* of the file that has its record */
    const struct fg_memo *memo; /* NULL until fg_site_describe, and so is the record */
    const char *record;
    size_t record_length;
};

/* Never NULL. Once the table is full, new places share the site of their "kind". */
struct fg_site *fg_site_for(uint64_t key, uint64_t kind, bool is_dangerous, bool *is_shared);
int fg_site_number(const struct fg_site *site);

/* NULL for 0. A new child may ask without the lock, before it has taken it once. */
const struct fg_site *fg_site_numbered(int number);

void fg_site_describe(struct fg_site *site, const struct fg_memo *memo,
                      const struct fg_text *record);
void fg_site_count(struct fg_site *site);

/* Whether fg_sites_flush has anything to write. May be asked without the lock. */
bool fg_sites_are_behind(void);
void fg_sites_flush(void);

/* A child starts with no forks of its own. */
void fg_sites_reset(void);

/* The records go elsewhere from now on, so every place starts a new site and a new count. */
void fg_sites_retire(void);

/* The record and the count of one site, or with 0 of all. Returns the size that this takes. */
size_t fg_sites_export(int only_site, char *into, size_t size);
