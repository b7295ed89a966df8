/* Hooks functions of libraries that may be loaded and unloaded, such as MPI's.
 *
 * If the shim exported their names, a program that probes for them would think that the library is
 * present. So we patch the library's own symbol table after it has loaded. Hold the lock. */
#pragma once

#include "loader/objects.h"

struct fg_diversion {
    const char *name;
    void *wrapper;
    void *real; /* the original function */
    /* The word that we patched, and its new value. If it differs, the library was unloaded. */
    uintptr_t entry, value;
};

/* False if the row is not hooked, or its library has been unloaded. */
bool fg_diversion_is_in_use(const struct fg_diversion *row);

/* Hooks each row's function in a stable object, unless another object already uses that row. To
 * hook one name in several libraries, give it several rows. GOT slots that are already bound are
 * patched too, in the objects after "before_callers". */
void fg_divert(const struct fg_object *object, const struct fg_object *before_callers,
               struct fg_diversion *rows, size_t count);
