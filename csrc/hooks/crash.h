/* Watches a child that lacks its parent's registered pages, and tells if it dies on one.
 *
 * Our SIGSEGV handler goes in front of the job's own, in such a child only. Workers install theirs
 * after the fork, so sigaction and signal are wrapped to keep ours in front and out of sight. */
#pragma once

#include <signal.h>

#include "output/sites.h"

/* In every new child. "site" is that of its fork if pages are missing, else NULL. */
void fg_crash_watch(const struct fg_site *site);

/* sigaction, as the job should see it. */
int fg_crash_sigaction(int number, const struct sigaction *action, struct sigaction *old);

bool fg_crash_is_watching(int number);
