#include "mpi_groups.h"

#include <string.h>

#include "dynamic.h"
#include "watchdog.h"

typedef uintptr_t handle;

/* Handles are ints in MPICH and its kin, and pointers elsewhere. */
static struct {
    size_t handle_size;
    handle mask, null;
    int (*is_started)(int *answer), (*is_over)(int *answer);
    int (*size)(handle communicator, int *size);
    int (*rank)(handle communicator, int *rank);
    int (*group)(handle communicator, handle *group);
    int (*translate)(handle from, int count, const int *ranks, handle to, int *translated);
    int (*free_group)(handle *group);
} mpi;

/* Returns MPI_COMM_WORLD, or 0 for an MPI that we do not know: a wrong handle would abort it. */
static handle find_world(const struct fg_object *library)
{
    char path[512];
    fg_object_path(library, path, sizeof path);
    if (strstr(fg_basename(path), "abi")) /* A build for the standard ABI has other handles. */
        return 0;
    if (fg_object_lookup(library, "ompi_mpi_comm_world", false)) {
        /* A program may hold its own copy of a library's data, and that copy is the live one. */
        mpi.handle_size = sizeof(handle);
        mpi.null = fg_lookup("ompi_mpi_comm_null", false);
        return fg_lookup("ompi_mpi_comm_world", false);
    }
    mpi.handle_size = sizeof(int);
    mpi.null = 0x04000000;
    return fg_object_lookup(library, "MPIR_Dup_fn", false) ? 0x44000000 : 0;
}

static struct fg_group describe(handle communicator, uint64_t id)
{
    struct fg_group group = {.handle = communicator, .id = id};
    mpi.size(communicator, &group.size);
    mpi.rank(communicator, &group.rank);
    return group;
}

void fg_mpi_groups_begin(void)
{
    struct fg_object library = {0};
    do {
        if (!fg_object_next(&library, false))
            return;
    } while (!fg_object_lookup(&library, "PMPI_Comm_size", false));
#define FIND(field, name) (mpi.field = (void *)fg_object_lookup(&library, name, false))
    int started = 0, over = 1;
    if (!FIND(is_started, "PMPI_Initialized") || !FIND(is_over, "PMPI_Finalized") ||
        mpi.is_started(&started) != 0 || mpi.is_over(&over) != 0 || !started || over)
        return;
    const handle world = find_world(&library);
    if (!world || fg_group_of(world) || !FIND(size, "PMPI_Comm_size") ||
        !FIND(rank, "PMPI_Comm_rank") || !FIND(group, "PMPI_Comm_group") ||
        !FIND(translate, "PMPI_Group_translate_ranks") || !FIND(free_group, "PMPI_Group_free"))
        return;
#undef FIND
    mpi.mask = mpi.handle_size == sizeof(int) ? UINT32_MAX : UINTPTR_MAX;
    const struct fg_group group = describe(world, FG_WORLD_GROUP);
    fg_group_add(group);
    if (group.size > 1)
        fg_watchdog_learn_rank(group.rank, group.size);
}

struct fg_group *fg_mpi_group_of(uintptr_t communicator)
{
    return fg_group_of(communicator & mpi.mask);
}

static handle handle_at(uintptr_t address)
{
    handle found = 0;
    return fg_peek(&found, address, mpi.handle_size) && found != mpi.null ? found : 0;
}

/* One call makes several communicators, which their first members tell apart. */
static int first_member(handle communicator, handle parent)
{
    handle own = 0, parents = 0;
    const int first = 0;
    int in_parent = 0;
    if (mpi.group(communicator, &own) == 0 && mpi.group(parent, &parents) == 0) {
        mpi.translate(own, 1, &first, parents, &in_parent);
        mpi.free_group(&own);
        mpi.free_group(&parents);
    }
    return in_parent;
}

void fg_mpi_group_made(const struct fg_group *parent, uintptr_t address)
{
    const handle made = handle_at(address);
    if (!made)
        return;
    uint64_t id =
        fg_hash_number(fg_hash_number(FG_HASH_START, parent->id), (uint64_t)parent->calls);
    id = fg_hash_number(id, (uint64_t)first_member(made, parent->handle));
    fg_group_add(describe(made, id));
}

void fg_mpi_group_freed(uintptr_t address)
{
    fg_group_remove(handle_at(address));
}
