/* fix mode's first decision, which has to be taken before libfabric starts. */
#pragma once

#include <stdbool.h>

/* The host has an RDMA device and no copy-on-fork, and no variable of the user's is in the way. */
bool fg_precaution_is_due(void);

/* Tells and records that FI_EFA_FORK_SAFE has been set. Hold the lock. */
void fg_precaution_note(void);

/* All three steps, for the start of a process. setenv allocates, so not from inside a wrapper. */
void fg_precaution_take(void);
