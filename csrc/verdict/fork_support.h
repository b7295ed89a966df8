/* Whether a library keeps registered pages from children, and what made it. Hold the lock. */
#pragma once

#include "verdict/devices.h"

struct fg_fork_support {
    uint64_t conditions;  /* the catalogue's "marked..." ones, and "only-nccl-pages" */
    bool may_be_partial;  /* Some registered pages may be unmarked, and so unprotected. */
    bool is_off_in_verbs; /* Whatever is marked, the pages registered with verbs are not. */
    bool will_mark;       /* Verbs fork support is on, and would protect what is registered next. */
};

/* Returns whether any page is marked. Ask only while a device may be open. */
enum fg_answer fg_fork_support_read(const struct fg_devices *devices,
                                    struct fg_fork_support *support);

/* The variables that turn a library's fork support on. */
enum {
    FG_SWITCH_VERBS = 1, /* as libfabric reads it: on, whatever its value */
    FG_SWITCH_EFA = 2,
    FG_SWITCH_RDMA_CORE = 4, /* the same variables as rdma-core 40 reads them: off if "0" */
    FG_SWITCH_CXI = 8,
    FG_SWITCHES_OF_LIBFABRIC = FG_SWITCH_VERBS | FG_SWITCH_EFA
};
unsigned fg_fork_switches(void);

/* A variable asks for huge pages. libfabric will not start with that and fork support together. */
bool fg_huge_pages_are_demanded(void);
