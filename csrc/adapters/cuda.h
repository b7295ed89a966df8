/* Notes the line that starts CUDA, and a forked child's attempt to use it. The job may catch the
 * child's error, so there is a message only if the child or its parent then fails. */
#pragma once

#include <stdbool.h>

/* Whether this process has loaded the driver. */
bool fg_cuda_is_loaded(void);

/* For a framework that refuses to use CUDA in this child, and so never calls the driver.
 * Do not hold the lock. */
void fg_cuda_note_refusal(void);

/* True if this child's or parent's status decides whether the refusal is a finding. Safe in the
 * child of a vfork. */
bool fg_cuda_note_exit(int status);
