/* Follows a thread through one fork: the wrapper, then libc's handlers, then back. */
#pragma once

#include "hooks/review.h"

/* Our own entry in libc's table. It sees the forks that no wrapper saw. */
extern const struct fg_registration fg_own_handlers;

/* What a thread knows about the fork that it is in. A fork in a handler nests. */
struct fg_passage {
    bool is_reviewed;
    bool is_wrapped;
    bool expects_inner_fork; /* Old forkpty and daemon call fork through us again. */
    bool child_lacks_pages;
    fg_handler_set reviewed, skipped;
    int16_t site;
};

/* False, with errno set, if the fork is refused. Else pass "outer" to fg_fork_end afterwards. */
bool fg_fork_begin(const char *name, void *caller, struct fg_passage *outer);
void fg_fork_end(const struct fg_passage *outer, pid_t child);

/* Returns whether the handler is to run. */
bool fg_before_fabric_handler(int index);

/* Says what this thread's next fork is for. */
void fg_fork_announce(enum fg_purpose purpose);

/* For --assume, after an announcement. The first says that the cluster's Python would not fork. The
 * second reviews a fork that only the cluster's would make, and is false if that is stopped. */
void fg_fork_exempt(void);
bool fg_fork_foresee(void);
/* Ends the announcement. Returns what became of the fork: the site of a refusal, FG_SPAWN_INSTEAD,
 * or else 0. */
#define FG_SPAWN_INSTEAD (-1)
int fg_fork_take_outcome(void);

/* Judges an exec or a second start. False, with errno and the outcome set, if it is refused. */
bool fg_restart_review(const char *name, const struct fg_facts *facts);

/* Records a worker that the fork server makes in place of a fork here. */
void fg_fork_note_served(void);

/* Opens (+1) or closes (-1) a block of accepted forks on this thread. */
void fg_fork_accept(int change);
