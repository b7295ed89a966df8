#include "adapters/mpi_calls.h"

#include "adapters/mpi_groups.h"
#include "loader/divert.h"
#include "loader/dynamic.h"
#include "stalls/call_tracker.h"

/* The function, its kind, and which argument, from 1, is its communicator, its peer, and the
 * communicator that it makes. Those of the first list have twins for large counts, such as
 * MPI_Bcast_c, which MPICH 4's callers use. */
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

/* In place of a communicator: the call involves ranks that we cannot name; or it frees the one that
 * its first argument points to. */
#define UNKNOWN (-1)
#define FREED (-2)
/* The new one is like its parent. So a session's stays unknown: MPI forbids comparing it with the
 * world. */
#define DUPLICATE(argument) (-(argument))

struct signature {
    const char *name;
    enum fg_step_kind kind;
    int communicator, peer, made;
};

/* Every argument of these functions is an integer or a pointer, and none has more than twelve.
 * Passing on more than were given does no harm. */
typedef uintptr_t word;
#define PARAMETERS                                                                                 \
    word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l

static inline __attribute__((always_inline)) int record(const struct signature signature,
                                                        const struct fg_diversion *row, PARAMETERS)
{
    const word arguments[] = {0, ARGUMENTS};
    const word communicator = signature.communicator == FREED ? fg_mpi_handle_at(a)
                              : signature.communicator > 0    ? arguments[signature.communicator]
                                                              : 0;
    /* MPI_Finalize may be freeing it, and then it is too late to learn. */
    const bool is_too_late = signature.communicator == FREED && !fg_group_of(communicator);
    struct fg_group *group =
        signature.communicator ? fg_mpi_group_of(is_too_late ? 0 : communicator) : NULL;
    const bool is_known = group && group->id != FG_UNKNOWN_GROUP;
    const int peer = signature.peer && is_known ? (int)arguments[signature.peer] : -1;
    const struct fg_step step = {
        .name = signature.name,
        .kind = signature.kind,
        .group = group ? group->id : 0,
        .number = is_known && signature.kind == FG_COLLECTIVE ? ++group->calls : 0,
        .peer = peer >= 0 ? group->first_peer + peer : -1,
    };
    struct fg_lane *lane = fg_call_enter(step, (uintptr_t)__builtin_return_address(0),
                                         (uintptr_t)__builtin_frame_address(0));
    const int result = ((int (*)(PARAMETERS))row->real)(ARGUMENTS);
    fg_call_leave(lane, result != 0);
    if (signature.communicator == FREED && result == 0)
        fg_group_remove(communicator, step.group);
    if (signature.made > 0 && result == 0)
        fg_mpi_group_made(group, fg_mpi_handle_at(arguments[signature.made]));
    if (signature.made < 0 && result == 0)
        fg_mpi_group_duplicated(group, fg_mpi_handle_at(arguments[-signature.made]));
    return result;
}

#define AS_INDEX(name, ...) INDEX_##name,
#define AS_INDICES(name, ...) INDEX_##name, INDEX_##name##_c,
enum {
    EACH_WITH_COUNTS(AS_INDICES) EACH_WITHOUT_COUNTS(AS_INDEX) ROW_COUNT
};
static struct fg_diversion rows[ROW_COUNT];

#define WRAPPER(symbol, name, ...)                                                                 \
    static int record_##symbol(PARAMETERS)                                                         \
    {                                                                                              \
        return record((struct signature){"MPI_" #name, __VA_ARGS__}, &rows[INDEX_##symbol],        \
                      ARGUMENTS);                                                                  \
    }
#define AS_WRAPPER(name, ...) WRAPPER(name, name, __VA_ARGS__)
#define AS_WRAPPERS(name, ...) WRAPPER(name, name, __VA_ARGS__) WRAPPER(name##_c, name, __VA_ARGS__)
EACH_WITH_COUNTS(AS_WRAPPERS)
EACH_WITHOUT_COUNTS(AS_WRAPPER)

/* Filled in here, as a table of addresses would cost every process its relocation. */
static void fill_rows(void)
{
#define FILL(symbol, ...)                                                                          \
    rows[INDEX_##symbol].name = "MPI_" #symbol;                                                    \
    rows[INDEX_##symbol].wrapper = record_##symbol;
#define FILL_BOTH(symbol, ...) FILL(symbol) FILL(symbol##_c)
    EACH_WITH_COUNTS(FILL_BOTH)
    EACH_WITHOUT_COUNTS(FILL)
}

void fg_mpi_calls_consider(const struct fg_object *object, const struct fg_object *before_new)
{
    /* A profiler defines some of the names too. It comes first, and so takes those rows. */
    if (!fg_object_lookup(object, "MPI_Finalize", true))
        return;
    fill_rows();
    fg_divert(object, before_new, rows, ROW_COUNT);
}
