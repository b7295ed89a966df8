/* What went wrong after a fork had been let through. Do not hold the lock. */
#pragma once

#include "output/sites.h"

/* In the child. It does nothing unless the address is on a page that the parent kept back. */
void fg_fork_failure_segfault(const struct fg_site *site, uintptr_t address, pid_t parent);

/* In the parent, whose fork has failed with ENOMEM. Leaves errno alone. */
void fg_fork_failure_no_memory(int site_number);
