/* Reports a child that crashes on a registered page that it did not inherit.
 *
 * Only such a child gets our SIGSEGV handler, which runs before the job's own. Workers install
 * theirs after the fork, so sigaction and signal are wrapped to keep ours first and hidden. */
#pragma once

#include <signal.h>

#include "output/sites.h"

/* Call in every new child. "site" is where it was forked if it lacks pages, else NULL. */
void fg_crash_watch(const struct fg_site *site);

/* sigaction, as the job should see it. */
int fg_crash_sigaction(int number, const struct sigaction *action, struct sigaction *old);

bool fg_crash_is_watching(int number);
