/* This process's fork sites and their counts. A site is a place that forks, together with its
 * verdict and action. Hold the lock.
 *
 * A site's full record is written once. After that only its count is, at growing intervals, so that
 * the file stays small however long the job runs. */
#pragma once

#include "output/message.h"

struct fg_site {
    uint64_t key;
    int64_t count, written_count;
    bool is_dangerous;
    bool is_unlisted;                      /* Its forks are only counted: see unlisted.h. */
    bool written_is_exact;                 /* The last count in the file claims to be exact. */
    unsigned file_number;                  /* of the file that has its record */
    const struct fg_site_details *details; /* NULL until fg_site_describe, as is the record */
    const char *record;
    size_t record_length;
};

/* Never NULL. Once the table is full, new places of one "kind" share one site. */
struct fg_site *fg_site_for(uint64_t key, uint64_t kind, bool is_dangerous, bool *is_shared);
int fg_site_number(const struct fg_site *site);

/* NULL for 0. A new child may call this without the lock, until its first fg_enter. */
const struct fg_site *fg_site_numbered(int number);

void fg_site_describe(struct fg_site *site, const struct fg_site_details *details,
                      const struct fg_text *record);
void fg_site_count(struct fg_site *site);

/* Whether fg_sites_flush has anything to write. Needs no lock. */
bool fg_sites_need_flush(void);
void fg_sites_flush(void);

/* A child starts with no forks of its own. */
void fg_sites_reset(void);

/* Call when the records move to another directory: every place then gets a new site and count. */
void fg_sites_move_to_new_file(void);

/* Copies out the record and count of one site, or of all for 0. Returns the size needed. */
size_t fg_sites_export(int only_site, char *into, size_t size);
