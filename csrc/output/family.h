/* What a process and the children that it forks count together. Hold the lock.
 *
 * A shell forks a child for every pipeline, and the child forks again. A record file for each would
 * fill a home directory, so past a limit such children's safe forks are only counted. */
#pragma once

#include "system.h"

/* Call before a fork, so that the child inherits the counters. */
void fg_family_found(void);

/* For a forked child that has no file yet. False if its safe fork has been counted instead. */
bool fg_family_may_list(void);

/* So that a pool of workers which all die alike prints one message. */
bool fg_family_is_first_to_tell(uint64_t news);

/* Whether fg_family_flush has anything to write. May be asked without the lock. */
bool fg_family_is_behind(void);
void fg_family_flush(void);
