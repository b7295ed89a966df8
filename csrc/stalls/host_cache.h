/* Lets the watchdogs of a host share one reading of a stamp, through a small file in /dev/shm.
 * Otherwise a large job would send thousands of requests a second to one file server. Hold the
 * lock. */
#pragma once

#include "base/system.h"

/* "key" identifies the stamp. */
void fg_host_cache_open(const char *key);
/* Calls "read" if no process of this host has done so in the last second. */
int64_t fg_host_cache_read(int64_t (*read)(void));
/* Removes the file's name. The processes that have it open go on using it. */
void fg_host_cache_unlink(void);
