/* Remembers where this process's children were forked, and which were killed by a signal. */
#pragma once

#include "base/json.h"
#include "base/system.h"

/* Wraps Python's waitpid to record children that a signal killed: a pool replaces a dead worker
 * silently, and then waits forever for its task. Idempotent. Hold the lock. */
void fg_children_watch(void);
/* In the parent, after a fork. Needs no lock. */
void fg_children_note_fork(pid_t child, int site);
/* Adds "forked_at" and "through", if we saw that fork. Hold the lock. */
void fg_children_write_origin(pid_t child, struct fg_text *json);
/* Lists the descendants, without those that have a watchdog and theirs. Hold the lock. */
size_t fg_children_list_unwatched(pid_t *descendants, size_t room, bool *has_watched);
/* Adds "deaths": the last few. Hold the lock. */
void fg_children_write_deaths(struct fg_text *json);
