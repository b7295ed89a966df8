/* Tracks a thread through one fork: our wrapper, then libc's fork handlers, then the return. */
#pragma once

#include "verdict/review.h"

/* Registers our own fork handlers, which see the forks that bypass the wrappers. Call once. */
void fg_forking_start(void);

/* The state of the fork that a thread is in. Forks nest when a fork or signal handler forks. */
struct fg_fork_state {
    bool is_reviewed;
    bool is_wrapped;
    bool expects_inner_fork; /* Old forkpty and daemon call fork through us again. */
    bool child_lacks_pages;
    bool is_armed;
    fg_handler_set reviewed, skipped;
    int16_t site;
    /* The attempt, for a review that was postponed until the fork handlers have run. */
    uint8_t purpose;
    const char *name;
    uintptr_t caller;
};

/* False, with errno set, if the fork is refused. Else pass "outer" to fg_fork_end afterwards. */
bool fg_fork_begin(const char *name, uintptr_t caller, struct fg_fork_state *outer);
void fg_fork_end(const struct fg_fork_state *outer, pid_t child);

/* For the Python hooks: says what this thread's next fork is for. */
void fg_fork_announce(enum fg_purpose purpose);

/* Under --assume, after fg_fork_announce: the cluster's Python would not fork here. */
void fg_fork_exempt(void);
/* Reviews a fork that only the cluster's Python would make. False if it is stopped. */
bool fg_fork_review_assumed(void);

/* Clears the purpose. Returns the site's number if the fork or exec was refused,
 * FG_SPAWN_INSTEAD, or else 0. */
#define FG_SPAWN_INSTEAD (-1)
int fg_fork_take_outcome(void);
void fg_fork_note_refused_exec(int site);

/* Records a worker that the fork server made in place of a fork in this process. */
void fg_fork_note_served(void);
