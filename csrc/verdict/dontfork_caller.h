/* Tells which library has made libibverbs mark some pages. Hold the lock. */
#pragma once

#include "loader/objects.h"

/* Bits, so that they make sets. */
enum fg_mark_caller {
    FG_CALLER_OTHER = 1,
    FG_CALLER_NCCL = 2,
    FG_CALLER_LIBFABRIC = 4, /* from 1.13, which has FI_EFA_FORK_SAFE */
    FG_CALLER_LIBCXI = 8,    /* It makes its marks itself, for whoever calls it. */
};

/* This thread is inside libibverbs' call of madvise. */
enum fg_mark_caller fg_mark_caller_now(void);

/* A library was unloaded, so its addresses may become another's. */
void fg_mark_callers_forget(void);

bool fg_nccl_is_loaded(void);
