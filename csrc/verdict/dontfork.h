/* The pages that libibverbs and libcxi keep from children, by madvise(MADV_DONTFORK).
 *
 * We watch those libraries' own calls, which is far cheaper than smaps and shows whose pages they
 * are. Exporting madvise instead would draw the memory hooks of UCX, libfabric and Open MPI to our
 * wrapper, and away from libc's function. Hold the lock. */
#pragma once

#include "verdict/mark_caller.h"

/* Each of the first three is a set of fg_mark_caller. */
struct fg_marks {
    unsigned lasting; /* whose marks are in force */
    unsigned ever;    /* who has made any in libibverbs, if only for a moment */
    unsigned first;   /* who turned libibverbs' fork support on, which begins with a trial mark */
    bool is_verbs_watched, is_cxi_watched; /* It is loaded, and no mark of it was missed. */
};

/* This thread is loading the object, or finds it loaded at install(). */
void fg_marks_note_loaded(const struct fg_object *object, const char *name, bool predates_install);
void fg_marks_note_unloaded(uintptr_t address_inside);

struct fg_marks fg_marks_read(void);

/* In a child: whether its parent had marked this address. */
bool fg_marks_cover(uintptr_t address, pid_t parent);
