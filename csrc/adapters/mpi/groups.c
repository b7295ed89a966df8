#include "adapters/mpi/groups.h"

#include "adapters/mpi/handles.h"
#include "loader/dynamic.h"
#include "stalls/watchdog.h"

#define RANKS_AT_ONCE 64

typedef uintptr_t handle;

static struct {
    int (*initialized)(int *answer), (*finalized)(int *answer);
    int (*size)(handle communicator, int *size);
    int (*rank)(handle communicator, int *rank);
    int (*group)(handle communicator, handle *group);
    int (*test_inter)(handle communicator, int *answer);
    int (*remote_size)(handle communicator, int *size);
    int (*remote_group)(handle communicator, handle *group);
    int (*translate)(handle from, int count, const int *ranks, handle to, int *translated);
    int (*free_group)(handle *group);
} mpi;
static bool is_ready;

struct fg_group fg_mpi_unknown_group = {.id = FG_UNKNOWN_GROUP};

static struct fg_group describe(handle communicator, uint64_t id)
{
    struct fg_group group = {.handle = communicator, .id = id};
    mpi.size(communicator, &group.size);
    mpi.rank(communicator, &group.rank);
    return group;
}

void fg_mpi_groups_begin(void)
{
    struct fg_object library;
    if (is_ready || !fg_mpi_find_library(&library))
        return;
#define FIND(field, name) (mpi.field = (void *)fg_object_lookup(&library, name, false))
    int started = 0, over = 1;
    if (!FIND(initialized, "PMPI_Initialized") || !FIND(finalized, "PMPI_Finalized") ||
        mpi.initialized(&started) != 0 || mpi.finalized(&over) != 0 || !started || over)
        return;
    if (!fg_mpi_handles_learn(&library) || !FIND(size, "PMPI_Comm_size") ||
        !FIND(rank, "PMPI_Comm_rank") || !FIND(group, "PMPI_Comm_group") ||
        !FIND(test_inter, "PMPI_Comm_test_inter") || !FIND(remote_size, "PMPI_Comm_remote_size") ||
        !FIND(remote_group, "PMPI_Comm_remote_group") ||
        !FIND(translate, "PMPI_Group_translate_ranks") || !FIND(free_group, "PMPI_Group_free"))
        return;
#undef FIND
    struct fg_group group = describe(fg_mpi.world, FG_WORLD_GROUP);
    fg_copy(group.name, sizeof group.name, "MPI_COMM_WORLD");
    fg_group_add(group);
    is_ready = true;
    if (group.size > 1)
        fg_watchdog_set_rank(group.rank, group.size);
}

/* The first members of a communicator, translated to their ranks in another one. */
struct members {
    int first; /* negative if any of them is not in the other */
    uint64_t hash;
};

static struct members translate(int (*group_of)(handle, handle *), handle communicator, int count,
                                handle other)
{
    struct members members = {-1, FG_HASH_START};
    handle own = 0, others = 0;
    if (group_of(communicator, &own) != 0)
        return members;
    bool are_all_found = mpi.group(other, &others) == 0;
    for (int done = 0; are_all_found && done < count; done += RANKS_AT_ONCE) {
        const int part = count - done < RANKS_AT_ONCE ? count - done : RANKS_AT_ONCE;
        int ranks[RANKS_AT_ONCE], translated[RANKS_AT_ONCE];
        for (int i = 0; i < part; i++)
            ranks[i] = done + i;
        are_all_found = mpi.translate(own, part, ranks, others, translated) == 0;
        for (int i = 0; are_all_found && i < part; i++) {
            are_all_found = translated[i] >= 0;
            members.hash = fg_hash_number(members.hash, (uint64_t)translated[i]);
        }
        members.first = !are_all_found ? -1 : done ? members.first : translated[0];
    }
    mpi.free_group(&own);
    if (others)
        mpi.free_group(&others);
    return members;
}

/* An intercommunicator is treated as one group. The side with the lower first rank is first. */
static void add_remote_group(struct fg_group *group, struct members *members)
{
    int size = 0;
    mpi.remote_size(group->handle, &size);
    const struct members remote = translate(mpi.remote_group, group->handle, size, fg_mpi.world);
    if (remote.first < members->first) {
        group->rank += size;
        members->first = remote.first;
    } else {
        group->first_peer = group->size;
    }
    group->size += size;
    group->is_intercommunicator = true;
    members->hash += remote.hash;
}

/* Without a usable parent, the id is derived from the members. */
static struct fg_group *register_by_members(handle communicator)
{
    int is_intercommunicator = 0;
    if (mpi.test_inter(communicator, &is_intercommunicator) != 0)
        return NULL;
    struct fg_group group = describe(communicator, FG_UNKNOWN_GROUP);
    struct members members = translate(mpi.group, communicator, group.size, fg_mpi.world);
    if (is_intercommunicator)
        add_remote_group(&group, &members);
    if (members.first >= 0) { /* Otherwise some belong to another launch, as after a spawn. */
        group.id = fg_group_next_id(members.hash);
        fg_log_forget_group(group.id);
    }
    return fg_group_add(group);
}

static __attribute__((noinline)) struct fg_group *register_new(uintptr_t communicator)
{
    static bool has_looked;
    if (!is_ready && !has_looked) { /* MPI_Init was not intercepted. */
        has_looked = true;
        fg_mpi_groups_begin();
    }
    communicator = fg_mpi_handle(communicator, FG_MPI_COMMUNICATOR);
    if (!is_ready || !communicator)
        return &fg_mpi_unknown_group;
    return fg_group_of(communicator) ?: register_by_members(communicator) ?: &fg_mpi_unknown_group;
}

struct fg_group *fg_mpi_group_of(uintptr_t communicator)
{
    return fg_group_of(communicator & fg_mpi.mask) ?: register_new(communicator);
}

static uint64_t next_child_id(const struct fg_group *parent)
{
    return fg_hash_number(fg_hash_number(FG_HASH_START, parent->id), (uint64_t)parent->calls);
}

struct fg_group *fg_mpi_group_created(const struct fg_group *parent, uintptr_t created)
{
    if (parent->handle && parent->id == FG_UNKNOWN_GROUP)
        return fg_mpi_group_duplicated(parent, created);
    int is_intercommunicator = 0;
    if (!created || !is_ready || mpi.test_inter(created, &is_intercommunicator) != 0)
        return NULL;
    if (is_intercommunicator || parent->is_intercommunicator || !parent->handle)
        return register_by_members(created);
    /* One call can create several communicators. Their first members distinguish them. */
    const int first = translate(mpi.group, created, 1, parent->handle).first;
    return fg_group_add(describe(created, fg_hash_number(next_child_id(parent), (uint64_t)first)));
}

struct fg_group *fg_mpi_group_duplicated(const struct fg_group *parent, uintptr_t created)
{
    struct fg_group group = *parent;
    group.handle = created;
    group.id = parent->id == FG_UNKNOWN_GROUP ? FG_UNKNOWN_GROUP : next_child_id(parent);
    group.calls = group.name[0] = 0;
    return created ? fg_group_add(group) : NULL;
}
