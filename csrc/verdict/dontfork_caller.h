/* Finds the library on whose behalf libibverbs calls madvise(MADV_DONTFORK). Hold the lock. */
#pragma once

#include "loader/objects.h"

/* These are bits, so that they can be combined into sets. */
enum fg_dontfork_caller {
    FG_CALLER_OTHER = 1,
    FG_CALLER_NCCL = 2,
    FG_CALLER_LIBFABRIC = 4, /* from 1.13, which has FI_EFA_FORK_SAFE */
    FG_CALLER_LIBCXI = 8,    /* It calls madvise itself, and its callers are not told apart. */
};

/* Call from inside libibverbs' call of madvise. */
enum fg_dontfork_caller fg_dontfork_caller_now(void);

/* Call when a library is unloaded: another one may get its addresses. */
void fg_dontfork_callers_forget(void);

bool fg_nccl_is_loaded(void);
