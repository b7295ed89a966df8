/* Tracks the loaded fabric libraries: their releases, and who loaded them. Hold the lock. */
#pragma once

#include "loader/objects.h"
#include "stacks/python/stack.h"

enum fg_library {
    FG_LIBFABRIC,
    FG_LIBIBVERBS,
    FG_LIBCXI, /* Slingshot's. It is tracked for dontfork.c, and is not recorded. */
    FG_LIBRARY_COUNT,
    FG_OTHER_LIBRARY = -1
};

#define FG_RELEASE(major, minor, patch) ((major) * 1000000 + (minor) * 1000 + (patch))

struct fg_release {
    int number; /* FG_RELEASE, or 0 when unknown */
    bool lacks_patch;
};

struct fg_origin {
    bool is_known;
    bool predates_install; /* Then "where" is the call of install(). */
    const char *by;        /* "Open MPI", "NCCL", ... or NULL */
    struct fg_frame where;
};

/* Wheels and conda bring their own copies of a library, so a process may have several. */
struct fg_fabric_copy {
    enum fg_library library;
    struct fg_extent extent; /* "end" is 0 in a free entry */
    uintptr_t madvise_slot;  /* for dontfork.c; 0 if it may have missed some calls */
};

enum fg_library fg_library_named(const char *file_name);

/* libfabric, one of its providers, or a library that has its EFA provider built in. */
bool fg_is_libfabric_code(const struct fg_object *object);

/* The release of the libfabric that this object belongs to. "may_call" allows calling fi_version,
 * for which the library must be fully loaded and stay loaded. */
struct fg_release fg_libfabric_release(const struct fg_object *object, bool may_call);
struct fg_release fg_loaded_libfabric_release(void);
void fg_release_describe(struct fg_release release, struct fg_text *text);

/* Such as 44, or 0 when unknown. */
int fg_loaded_rdma_core_release(void);

/* Call on the thread that loads the object, or at install(). NULL unless it is a new copy. */
struct fg_fabric_copy *fg_fabric_note_loaded(const struct fg_object *object, const char *path,
                                             bool predates_install);
void fg_fabric_note_unloaded(uintptr_t address_inside);

/* Call on the thread on which libfabric registers a prepare handler. */
void fg_fabric_note_armed(const struct fg_object *owner);

/* Steps through the loaded copies of a library; start from NULL. */
const struct fg_fabric_copy *fg_fabric_next(enum fg_library library,
                                            const struct fg_fabric_copy *previous);
bool fg_fabric_is_loaded(enum fg_library library);

/* Whether the address is inside a fabric library. Needs no lock. */
bool fg_fabric_contains(uintptr_t address);

const struct fg_origin *fg_fabric_load_origin(enum fg_library library);
const struct fg_origin *fg_fabric_arm_origin(void);
bool fg_fabric_uses_open_mpi(void);

void fg_fabric_write_libraries(struct fg_text *json);
