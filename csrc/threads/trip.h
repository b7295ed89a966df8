/* Records and announces that a child has used something that its fork left armed. Hold the lock. */
#pragma once

#include "output/records.h"
#include "threads/inheritance.h"

struct fg_trip {
    enum fg_problem problem;
    const struct fg_inheritance *child;
    const char *runtime; /* what the child waits for; NULL for the start's own runtime */
    int start;           /* in the child's table; 0 if unknown */
    int64_t threads;     /* how many were lost */
    uint64_t conditions;
    bool has_timeout;
    struct fg_blame *blame; /* the child's stacks */
};

/* The child must be this process, or the open target. The details are static. */
const struct fg_site_details *fg_trip_describe(const struct fg_trip *trip);
struct fg_text *fg_trip_record(const struct fg_trip *trip, const struct fg_site_details *details);
/* Prints nothing if another child from the same fork has tripped at the same line. */
void fg_trip_print(enum fg_problem problem, const struct fg_site_details *details);

/* A deadlock has a file in the live directory for as long as it stands, so that one observer
 * reports it and one withdraws it. */

/* False if somebody else has claimed it. */
bool fg_deadlock_claim(const struct fg_inheritance *child);
bool fg_deadlock_is_claimed(const struct fg_inheritance *child);
/* The record that withdraws it, or NULL if somebody else has done so. Prints one line. */
struct fg_text *fg_deadlock_withdraw(const struct fg_inheritance *child);
/* Grows with each claim of the run. */
int64_t fg_deadlock_claim_count(void);
