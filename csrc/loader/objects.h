/* The loaded objects, read straight from the loader's list.
 *
 * dlsym, dladdr and dl_iterate_phdr all take loader locks. Another thread may hold one while it
 * waits for the forking thread, and in a forked child one can stay locked for ever.
 *
 * "stable" means that no object can be unloaded during the call, as in a constructor. */
#pragma once

#include <elf.h>

#include "base/peek.h"

/* The first, public fields of the loader's struct link_map. */
struct fg_object {
    uintptr_t base, name, dynamic, next;
};

struct fg_extent {
    struct fg_object object;
    uintptr_t start, end;
    uintptr_t unwind_index;         /* .eh_frame_hdr, or 0 */
    uintptr_t data_start, data_end; /* the last writable segment */
    uintptr_t relro_start, relro_end;
};

static inline bool fg_extent_contains(const struct fg_extent *extent, uintptr_t address)
{
    return address >= extent->start && address < extent->end;
}

/* Steps through the objects in lookup order; start from a zeroed one. */
bool fg_object_next(struct fg_object *object, bool stable);
bool fg_object_is_shim(const struct fg_object *object);
bool fg_object_is_program(const struct fg_object *object);
void fg_object_path(const struct fg_object *object, char *path, size_t size);
/* Ends in a slash. */
void fg_object_directory(const struct fg_object *object, char *path, size_t size);

/* The file's name without its directory. Hold the lock; valid until the next call. */
const char *fg_object_name(const struct fg_object *object);

bool fg_object_extent(const struct fg_object *object, struct fg_extent *extent);

/* Stores a word in the object, even where the loader has made it read-only. */
bool fg_object_overwrite(const struct fg_object *object, uintptr_t address, uintptr_t value);

/* Finds the object that contains the address. Hold the lock. */
bool fg_object_at(uintptr_t address, struct fg_extent *extent);

/* These clear fg_object_at's caches: after a load or an unload, and for a new target process. */
void fg_objects_changed(void);
void fg_objects_forget_target(void);
