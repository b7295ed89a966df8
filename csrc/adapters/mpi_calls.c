/* The MPI adapter for --stall-after: wraps every MPI call that can wait for another rank. It uses
 * no MPI header, so one binary works with every MPI. */
#include "adapters/adapters.h"
#include "adapters/mpi_groups.h"
#include "stalls/call_tracker.h"

/* Columns: the function, its kind, and the positions (from 1) of three arguments: the communicator,
 * the peer, and the communicator that it creates. The functions in the first list also have a
 * large-count variant, such as MPI_Bcast_c, which programs built for MPICH 4 call. */
#define EACH_WITH_COUNTS(X)                                                                        \
    X(Allgather, FG_COLLECTIVE, 7, 0, 0)                                                           \
    X(Allgatherv, FG_COLLECTIVE, 8, 0, 0)                                                          \
    X(Allreduce, FG_COLLECTIVE, 6, 0, 0)                                                           \
    X(Alltoall, FG_COLLECTIVE, 7, 0, 0)                                                            \
    X(Alltoallv, FG_COLLECTIVE, 9, 0, 0)                                                           \
    X(Alltoallw, FG_COLLECTIVE, 9, 0, 0)                                                           \
    X(Bcast, FG_COLLECTIVE, 5, 0, 0)                                                               \
    X(Exscan, FG_COLLECTIVE, 6, 0, 0)                                                              \
    X(Gather, FG_COLLECTIVE, 8, 0, 0)                                                              \
    X(Gatherv, FG_COLLECTIVE, 9, 0, 0)                                                             \
    X(Neighbor_allgather, FG_COLLECTIVE, 7, 0, 0)                                                  \
    X(Neighbor_allgatherv, FG_COLLECTIVE, 8, 0, 0)                                                 \
    X(Neighbor_alltoall, FG_COLLECTIVE, 7, 0, 0)                                                   \
    X(Neighbor_alltoallv, FG_COLLECTIVE, 9, 0, 0)                                                  \
    X(Neighbor_alltoallw, FG_COLLECTIVE, 9, 0, 0)                                                  \
    X(Reduce, FG_COLLECTIVE, 7, 0, 0)                                                              \
    X(Reduce_scatter, FG_COLLECTIVE, 6, 0, 0)                                                      \
    X(Reduce_scatter_block, FG_COLLECTIVE, 6, 0, 0)                                                \
    X(Scan, FG_COLLECTIVE, 6, 0, 0)                                                                \
    X(Scatter, FG_COLLECTIVE, 8, 0, 0)                                                             \
    X(Scatterv, FG_COLLECTIVE, 9, 0, 0)                                                            \
    X(Win_allocate, FG_COLLECTIVE, 4, 0, 0)                                                        \
    X(Win_allocate_shared, FG_COLLECTIVE, 4, 0, 0)                                                 \
    X(Win_create, FG_COLLECTIVE, 5, 0, 0)                                                          \
    X(Mrecv, FG_MESSAGE, 0, 0, 0)                                                                  \
    X(Recv, FG_MESSAGE, 6, 4, 0)                                                                   \
    X(Rsend, FG_MESSAGE, 6, 4, 0)                                                                  \
    X(Send, FG_MESSAGE, 6, 4, 0)                                                                   \
    X(Sendrecv, FG_MESSAGE, 11, 9, 0)                                                              \
    X(Sendrecv_replace, FG_MESSAGE, 8, 6, 0)                                                       \
    X(Ssend, FG_MESSAGE, 6, 4, 0)
#define EACH_WITHOUT_COUNTS(X)                                                                     \
    X(Barrier, FG_COLLECTIVE, 1, 0, 0)                                                             \
    X(Cart_create, FG_COLLECTIVE, 1, 0, 6)                                                         \
    X(Cart_sub, FG_COLLECTIVE, 1, 0, 3)                                                            \
    X(Comm_create, FG_COLLECTIVE, 1, 0, 3)                                                         \
    X(Comm_create_from_group, FG_COLLECTIVE, UNKNOWN, 0, DUPLICATE(5))                             \
    X(Comm_create_group, FG_COLLECTIVE, UNKNOWN, 0, 4)                                             \
    X(Comm_dup, FG_COLLECTIVE, 1, 0, DUPLICATE(2))                                                 \
    X(Comm_dup_with_info, FG_COLLECTIVE, 1, 0, DUPLICATE(3))                                       \
    X(Comm_idup, FG_COLLECTIVE, 1, 0, DUPLICATE(2))                                                \
    X(Comm_idup_with_info, FG_COLLECTIVE, 1, 0, DUPLICATE(3))                                      \
    X(Comm_split, FG_COLLECTIVE, 1, 0, 4)                                                          \
    X(Comm_split_type, FG_COLLECTIVE, 1, 0, 5)                                                     \
    X(Dist_graph_create, FG_COLLECTIVE, 1, 0, 9)                                                   \
    X(Dist_graph_create_adjacent, FG_COLLECTIVE, 1, 0, 10)                                         \
    X(File_close, FG_COLLECTIVE, 0, 0, 0)                                                          \
    X(File_open, FG_COLLECTIVE, 1, 0, 0)                                                           \
    X(Graph_create, FG_COLLECTIVE, 1, 0, 6)                                                        \
    X(Intercomm_create, FG_COLLECTIVE, 1, 0, 6)                                                    \
    X(Intercomm_create_from_groups, FG_COLLECTIVE, UNKNOWN, 0, DUPLICATE(9))                       \
    X(Intercomm_merge, FG_COLLECTIVE, 1, 0, 3)                                                     \
    X(Win_fence, FG_COLLECTIVE, 0, 0, 0)                                                           \
    X(Win_free, FG_COLLECTIVE, 0, 0, 0)                                                            \
    X(Mprobe, FG_MESSAGE, 3, 1, 0)                                                                 \
    X(Probe, FG_MESSAGE, 3, 1, 0)                                                                  \
    X(Wait, FG_MESSAGE, 0, 0, 0)                                                                   \
    X(Waitall, FG_MESSAGE, 0, 0, 0)                                                                \
    X(Waitany, FG_MESSAGE, 0, 0, 0)                                                                \
    X(Waitsome, FG_MESSAGE, 0, 0, 0)                                                               \
    X(Comm_disconnect, FG_COLLECTIVE, FREED, 0, 0)                                                 \
    X(Comm_free, FG_COLLECTIVE, FREED, 0, 0)                                                       \
    X(Finalize, FG_SHUTDOWN, 0, 0, 0)

/* Special values for the communicator column. */
#define UNKNOWN (-1) /* The other ranks in the call cannot be identified. */
#define FREED (-2)   /* The first argument points to a communicator, which the call frees. */
/* The new communicator copies its parent's description. One from an MPI session thus stays unknown,
 * as it must: MPI forbids comparing it with the world. */
#define DUPLICATE(argument) (-(argument))

struct signature {
    const char *name;
    enum fg_call_kind kind;
    int communicator, peer, created;
};

/* Every argument of these functions is an integer or a pointer, and none has more than twelve.
 * Passing on more arguments than the caller gave is harmless. */
#define PARAMETERS                                                                                 \
    fg_word a, fg_word b, fg_word c, fg_word d, fg_word e, fg_word f, fg_word g, fg_word h,        \
        fg_word i, fg_word j, fg_word k, fg_word l
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l

static inline
    __attribute__((always_inline)) int track_call(const struct signature signature,
                                                  const struct fg_diversion *row, PARAMETERS)
{
    const fg_word arguments[] = {0, ARGUMENTS};
    const fg_word communicator = signature.communicator == FREED ? fg_mpi_handle_at(a)
                                 : signature.communicator > 0    ? arguments[signature.communicator]
                                                                 : 0;
    /* Do not query a communicator first seen as it is freed: MPI_Finalize may be running. */
    const bool is_too_late = signature.communicator == FREED && !fg_group_of(communicator);
    struct fg_group *group =
        signature.communicator ? fg_mpi_group_of(is_too_late ? 0 : communicator) : NULL;
    const bool is_known = group && group->id != FG_UNKNOWN_GROUP;
    const int peer = signature.peer && is_known ? (int)arguments[signature.peer] : -1;
    const struct fg_call call = {
        .name = signature.name,
        .kind = signature.kind,
        .group = group ? group->id : 0,
        .number = is_known && signature.kind == FG_COLLECTIVE ? ++group->calls : 0,
        .peer = peer >= 0 ? group->first_peer + peer : -1,
    };
    struct fg_call_slot *slot =
        fg_call_enter(call, FG_CALL_SITE, (uintptr_t)__builtin_frame_address(0));
    const int result = ((int (*)(PARAMETERS))row->real)(ARGUMENTS);
    fg_call_leave(slot, result != 0);
    if (signature.communicator == FREED && result == 0)
        fg_group_remove(communicator, call.group);
    if (signature.created > 0 && result == 0)
        fg_mpi_group_created(group, fg_mpi_handle_at(arguments[signature.created]));
    if (signature.created < 0 && result == 0)
        fg_mpi_group_duplicated(group, fg_mpi_handle_at(arguments[-signature.created]));
    return result;
}

#define AS_INDEX(name, ...) INDEX_##name,
#define AS_INDICES(name, ...) INDEX_##name, INDEX_##name##_c,
enum {
    EACH_WITH_COUNTS(AS_INDICES) EACH_WITHOUT_COUNTS(AS_INDEX) ROW_COUNT
};
static struct fg_diversion rows[ROW_COUNT];

#define WRAPPER(symbol, name, ...)                                                                 \
    static int wrap_##symbol(PARAMETERS)                                                           \
    {                                                                                              \
        return track_call((struct signature){"MPI_" #name, __VA_ARGS__}, &rows[INDEX_##symbol],    \
                          ARGUMENTS);                                                              \
    }
#define AS_WRAPPER(name, ...) WRAPPER(name, name, __VA_ARGS__)
#define AS_WRAPPERS(name, ...) WRAPPER(name, name, __VA_ARGS__) WRAPPER(name##_c, name, __VA_ARGS__)
EACH_WITH_COUNTS(AS_WRAPPERS)
EACH_WITHOUT_COUNTS(AS_WRAPPER)

/* A PMPI profiler defines some of these names too. It loads first, so it gets those rows. */
static void fill_rows(const struct fg_object *object, const struct fg_object *before_new)
{
    (void)before_new;
    (void)object;
    /* Filled at run time: a static table of addresses would need relocating in every process. */
#define FILL(symbol, ...)                                                                          \
    rows[INDEX_##symbol].name = "MPI_" #symbol;                                                    \
    rows[INDEX_##symbol].wrapper = wrap_##symbol;
#define FILL_BOTH(symbol, ...) FILL(symbol) FILL(symbol##_c)
    EACH_WITH_COUNTS(FILL_BOTH)
    EACH_WITHOUT_COUNTS(FILL)
}

const struct fg_adapter fg_mpi_calls = {
    "MPI_Finalize", FG_FOR_STALLS, rows, ROW_COUNT, fill_rows, .catch_up = fg_mpi_groups_begin};
