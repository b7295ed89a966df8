/* Whether verbs fork support is on, and which pages it keeps from children.
 *
 * libibverbs does that by madvise(MADV_DONTFORK), whoever asked for it. /proc/self/smaps shows the
 * marks, but reading it can cost more than the fork. So we watch libibverbs' own calls, and read
 * smaps once only if we came too late for that. Exporting madvise instead would draw the memory
 * hooks of UCX, libfabric and Open MPI to our wrapper, and away from libc's function. */
#pragma once

#include "devices.h"
#include "objects.h"

/* libibverbs is being loaded now, so none of its calls has been missed. Hold the lock. */
void fg_marks_watch(const struct fg_object *libibverbs);

/* Ask only while memory is pinned. Hold the lock. */
enum fg_answer fg_marks_are_made(void);

/* In a child: whether its parent had marked this address. Hold the lock. */
bool fg_marks_cover(uintptr_t address, pid_t parent);
