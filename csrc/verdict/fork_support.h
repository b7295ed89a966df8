/* "Fork support" is rdma-core's term for marking registered pages MADV_DONTFORK, so that children
 * do not inherit them. This finds out whether it is on, and what turned it on. Hold the lock. */
#pragma once

#include "verdict/devices.h"

struct fg_fork_support {
    uint64_t conditions;  /* the catalogue's "marked..." ones, and "only-nccl-pages" */
    bool may_be_partial;  /* Some registered pages may be unmarked, and so unprotected. */
    bool is_off_in_verbs; /* Whatever is marked, the pages registered with verbs are not. */
    bool will_mark;       /* Verbs fork support is on, and would protect what is registered next. */
};

/* Returns whether any page is marked. Call only while a device may be open. */
enum fg_answer fg_fork_support_read(const struct fg_devices *devices,
                                    struct fg_fork_support *support);

/* The fork-safe variables that are set, as bits. */
enum {
    FG_VARIABLE_VERBS = 1, /* RDMAV_FORK_SAFE or IBV_FORK_SAFE as libfabric reads them: any value */
    FG_VARIABLE_EFA = 2,
    FG_VARIABLE_RDMA_CORE = 4, /* the same two as rdma-core 40 reads them: any value but "0" */
    FG_VARIABLE_CXI = 8,
    FG_VARIABLES_OF_LIBFABRIC = FG_VARIABLE_VERBS | FG_VARIABLE_EFA
};
unsigned fg_fork_safe_variables(void);

/* Whether a variable asks for huge pages. libfabric refuses to combine those with fork support. */
bool fg_huge_pages_are_requested(void);
