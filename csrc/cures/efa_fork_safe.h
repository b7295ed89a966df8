/* On hosts that need it, mode fix sets FI_EFA_FORK_SAFE=1 before libfabric starts. */
#pragma once

#include <stdbool.h>

/* The host has an RDMA device and no copy-on-fork, and the user has set no conflicting variable. */
bool fg_efa_fork_safe_is_needed(void);

/* Records and prints that the variable has been set. Takes the lock. */
void fg_efa_fork_safe_report(void);

/* Checks, sets and reports. setenv allocates, so call it at start, never from a wrapper. */
void fg_efa_fork_safe_apply(void);
