/* Stands in for functions of libraries that may come and go, such as MPI's.
 *
 * Exporting their names would tell a program that probes for them that the library is there. So
 * the library's own symbol table is pointed at our wrapper once it has loaded. Hold the lock. */
#pragma once

#include "loader/objects.h"

struct fg_diversion {
    const char *name;
    void *wrapper;
    void *real; /* what the wrapper passes its call on to */
    /* The word that we changed, and its value: it stays so until the library is unloaded. */
    uintptr_t entry, value;
};

/* Diverts what a stable object defines, unless an earlier object holds that row; to follow several
 * libraries, give a name several rows. Calls that the objects after "before_callers" have bound
 * already are diverted too. */
void fg_divert(const struct fg_object *object, const struct fg_object *before_callers,
               struct fg_diversion *rows, size_t count);
