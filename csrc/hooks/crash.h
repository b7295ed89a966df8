/* Reports a child that crashes on a registered page that it did not inherit. Only such a child gets
 * our SIGSEGV handler. */
#pragma once

#include "output/sites.h"

/* Call in every new child. "site" is where it was forked if it lacks pages, else NULL. */
void fg_crash_watch(const struct fg_site *site);
