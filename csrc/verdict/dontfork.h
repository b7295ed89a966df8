/* Tracks "marks": the pages that libibverbs and libcxi keep from children with MADV_DONTFORK.
 *
 * We hook madvise in those libraries' GOTs, which is far cheaper than reading smaps and shows who
 * registered the pages. If the shim exported madvise instead, the memory hooks of UCX, libfabric
 * and Open MPI would patch our function and not libc's. Hold the lock. */
#pragma once

#include "verdict/dontfork_caller.h"
#include "verdict/fabric.h"

/* Each of the first three is a set of fg_dontfork_caller. */
struct fg_marks {
    unsigned current; /* who has marks now */
    unsigned ever;    /* who has ever had marks through libibverbs */
    unsigned first;   /* who called ibv_fork_init first, which marks a test page */
    bool is_verbs_watched, is_cxi_watched; /* It is loaded, and we have seen all its marks. */
};

/* Call for each new copy of a fabric library. */
void fg_dontfork_hook(struct fg_fabric_copy *copy, bool predates_install);

struct fg_marks fg_dontfork_read(void);

/* In a child: whether its parent had marked this address. */
bool fg_dontfork_covers(uintptr_t address, pid_t parent);
