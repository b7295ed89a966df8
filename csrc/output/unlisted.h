/* Keeps the records small when a job starts the same short process over and over. Hold the lock.
 *
 * For each rank and program, the first few processes that start, or that fork safely at one place,
 * are "listed": they get a record file. The safe forks of later ones only add to one count for the
 * host. The command itself, the ranks and every dangerous fork are always listed. */
#pragma once

#include "base/system.h"

/* Lists everything that this process does. Its children do not inherit that. */
void fg_unlisted_exempt(void);

/* Call once for each place in a process; 0 means the program's start. A place must have the same
 * number in every process. Returns true on any error. */
bool fg_unlisted_may_list(uint64_t place);

/* Adds to the host's count of safe forks that are not listed. False if it could not be written. */
bool fg_unlisted_add(int64_t forks);
