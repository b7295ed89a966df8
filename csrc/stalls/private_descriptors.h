/* The watchdog has its own descriptor table, because the job may close any descriptor or rely on
 * getting the lowest free number.
 *
 * The table holds only the job's standard error and the launcher's socket. The watchdog closes each
 * when the job does, because a reader may be waiting for EOF. Call these on its thread. */
#pragma once

#include <stdbool.h>

/* The thread shares the job's table if asked to, or if the system cannot unshare it. */
void fg_private_descriptors_take(bool shares_job_table);
/* Call at every tick. */
void fg_private_descriptors_release_closed(void);
/* MPICH's socket to its launcher, under --kill-on-stall. -1 if there is none. */
int fg_private_launcher_socket(void);
