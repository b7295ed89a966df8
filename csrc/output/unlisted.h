/* Keeps the records small when a job starts the same short process over and over. Hold the lock.
 *
 * In each rank, the first few processes of a program that start, or that fork safely at one place,
 * are listed in files of their own. The safe forks of later ones only add to one count for the
 * host. The command and the ranks are always listed, and so is whatever is dangerous. */
#pragma once

#include "base/system.h"

/* All that this process does is listed. Its children do not inherit that. */
void fg_unlisted_exempt(void);

/* Ask once for each place in a process; 0 stands for the program's start. The place must have the
 * same number in every process. When in doubt, the answer is yes. */
bool fg_unlisted_may_list(uint64_t place);

/* Adds to the host's count of safe forks that are not listed. False if it could not be written. */
bool fg_unlisted_add(int64_t forks);
