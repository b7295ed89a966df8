/* Reports a fork that went ahead and then failed, or whose child crashed. Do not hold the lock. */
#pragma once

#include "output/sites.h"

/* In the child. Does nothing unless the parent had marked the address MADV_DONTFORK. */
void fg_fork_failure_segfault(const struct fg_site *site, uintptr_t address, pid_t parent);

/* In the parent, whose fork has failed with ENOMEM. Preserves errno. */
void fg_fork_failure_no_memory(int site_number);
