/* What a fork by the calling thread would leave armed in the child. Hold the lock. */
#pragma once

#include "threads/starts.h"

struct fg_census {
    bool is_armed;
    bool has_native_threads;        /* A library's fork handler may yet stop them. */
    uint16_t counts[FG_MAX_STARTS]; /* of the threads that arm the fork, by their start */
};

/* Brings the table of threads up to date. That is skipped if no thread has started or ended since
 * the last call, unless "is_forced". */
const struct fg_census *fg_census_take(bool is_forced);

/* Steps through the starts that arm the fork, from an index of -1. */
bool fg_census_next(const struct fg_census *census, int *index);
/* The facts for the lines of child-may-hang. They are static. */
const struct fg_facts *fg_census_facts(const struct fg_census *census, int index);

/* Adds "lost_threads". */
void fg_census_write(const struct fg_census *census, struct fg_text *json);

/* Notes that the library at this address has started a runtime which a child cannot use, whether
 * or not it has threads. "is_now" is false if it did so before we could see it. */
void fg_census_add_threadless(uintptr_t address, bool is_now);
