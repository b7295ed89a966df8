/* The watchdog has a descriptor table of its own, since the job may close any descriptor, or count
 * on getting the lowest free one.
 *
 * Of the job's files it keeps only the console and the launcher's socket, and those only while the
 * job does: whoever reads them may be waiting for their end. */
#pragma once

#include <stdbool.h>

/* All of these are for the watchdog's thread. It also shares where the system gives it no table. */
void fg_private_descriptors_take(bool shares_jobs_table);
/* Call at every tick. */
void fg_private_descriptors_release_closed(void);
/* MPICH's line to its launcher, under --kill-on-stall. -1 if there is none. */
int fg_private_launcher_socket(void);
