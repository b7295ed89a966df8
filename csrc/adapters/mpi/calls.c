/* The MPI adapter for --stall-after: wraps every MPI call that can wait for another rank. It uses
 * no MPI header, so one binary works with every MPI. */
#include "adapters/adapters.h"
#include "adapters/mpi/groups.h"
#include "adapters/mpi/tracking.h"

/* The columns are fields of struct fg_mpi_function. */

#define DOES(what, call_kind) .action = FG_MPI_##what, .kind = call_kind
#define COLLECTIVE(X, Name, name, communicator, ...)                                               \
    X(Name, .group = communicator, __VA_ARGS__)                                                    \
    X(I##name, .group = communicator, .request = communicator + 1, __VA_ARGS__)
#define MESSAGE(X, Name, name, direction)                                                          \
    X(Name, .kind = direction, .peer = 4, .tag = 5, .group = 6)                                    \
    X(I##name, .kind = direction, .peer = 4, .tag = 5, .group = 6, .request = 7)                   \
    X(Name##_init, DOES(PREPARE, direction), .peer = 4, .tag = 5, .group = 6, .request = 7)
#define EXCHANGE(X, Name, name, source, communicator)                                              \
    X(Name, EXCHANGES(source), .group = communicator)                                              \
    X(I##name, EXCHANGES(source), .group = communicator, .request = communicator + 1)
#define EXCHANGES(source)                                                                          \
    DOES(EXCHANGE, FG_RECEIVE), .send_peer = 4, .send_tag = 5, .peer = source, .tag = source + 1
#define ON_FILE .on = FG_MPI_FILE, .group = 1
#define FILE_ACCESS(X, way)                                                                        \
    X(File_##way##_all, ON_FILE)                                                                   \
    X(File_##way##_all_begin, ON_FILE)                                                             \
    X(File_##way##_at_all, ON_FILE)                                                                \
    X(File_##way##_at_all_begin, ON_FILE)                                                          \
    X(File_##way##_ordered, ON_FILE)                                                               \
    X(File_##way##_ordered_begin, ON_FILE)                                                         \
    X(File_i##way##_all, ON_FILE, .request = 5)                                                    \
    X(File_i##way##_at_all, ON_FILE, .request = 6)
#define WINDOW(position) .on = FG_MPI_WINDOW, .group = position
#define REQUESTS DOES(COMPLETE, FG_MESSAGE), .request_count = 1, .request = 2

/* These also have a large-count variant, such as MPI_Bcast_c, which programs built for MPICH 4
 * call. A count is listed only where every rank must pass the same one. */
#define EACH_WITH_COUNTS(X)                                                                        \
    COLLECTIVE(X, Allgather, allgather, 7, .count = 5)                                             \
    COLLECTIVE(X, Allgatherv, allgatherv, 8)                                                       \
    COLLECTIVE(X, Allreduce, allreduce, 6, .count = 3)                                             \
    COLLECTIVE(X, Alltoall, alltoall, 7, .count = 5)                                               \
    COLLECTIVE(X, Alltoallv, alltoallv, 9)                                                         \
    COLLECTIVE(X, Alltoallw, alltoallw, 9)                                                         \
    COLLECTIVE(X, Bcast, bcast, 5, .count = 2, .peer = 4)                                          \
    COLLECTIVE(X, Exscan, exscan, 6, .count = 3)                                                   \
    COLLECTIVE(X, Gather, gather, 8, .peer = 7)                                                    \
    COLLECTIVE(X, Gatherv, gatherv, 9, .peer = 8)                                                  \
    COLLECTIVE(X, Neighbor_allgather, neighbor_allgather, 7)                                       \
    COLLECTIVE(X, Neighbor_allgatherv, neighbor_allgatherv, 8)                                     \
    COLLECTIVE(X, Neighbor_alltoall, neighbor_alltoall, 7)                                         \
    COLLECTIVE(X, Neighbor_alltoallv, neighbor_alltoallv, 9)                                       \
    COLLECTIVE(X, Neighbor_alltoallw, neighbor_alltoallw, 9)                                       \
    COLLECTIVE(X, Reduce, reduce, 7, .count = 3, .peer = 6)                                        \
    COLLECTIVE(X, Reduce_scatter, reduce_scatter, 6)                                               \
    COLLECTIVE(X, Reduce_scatter_block, reduce_scatter_block, 6, .count = 3)                       \
    COLLECTIVE(X, Scan, scan, 6, .count = 3)                                                       \
    COLLECTIVE(X, Scatter, scatter, 8, .peer = 7)                                                  \
    COLLECTIVE(X, Scatterv, scatterv, 9, .peer = 8)                                                \
    MESSAGE(X, Bsend, bsend, FG_SEND)                                                              \
    MESSAGE(X, Rsend, rsend, FG_SEND)                                                              \
    MESSAGE(X, Send, send, FG_SEND)                                                                \
    MESSAGE(X, Ssend, ssend, FG_SEND)                                                              \
    MESSAGE(X, Recv, recv, FG_RECEIVE)                                                             \
    EXCHANGE(X, Sendrecv, sendrecv, 9, 11)                                                         \
    EXCHANGE(X, Sendrecv_replace, sendrecv_replace, 6, 8)                                          \
    X(Mrecv, .kind = FG_MESSAGE, .has_unknown_members = true)                                      \
    FILE_ACCESS(X, read)                                                                           \
    FILE_ACCESS(X, write)                                                                          \
    X(Win_allocate, .group = 4, .makes = FG_MPI_WINDOW, .created = 6)                              \
    X(Win_allocate_shared, .group = 4, .makes = FG_MPI_WINDOW, .created = 6)                       \
    X(Win_create, .group = 5, .makes = FG_MPI_WINDOW, .created = 6)

#define EACH_WITHOUT_COUNTS(X)                                                                     \
    COLLECTIVE(X, Barrier, barrier, 1)                                                             \
    X(Cart_create, .group = 1, .created = 6)                                                       \
    X(Cart_sub, .group = 1, .created = 3)                                                          \
    X(Comm_create, .group = 1, .created = 3)                                                       \
    X(Comm_create_from_group, .has_unknown_members = true, .created = 5, .is_duplicate = true)     \
    X(Comm_create_group, .has_unknown_members = true, .created = 4)                                \
    X(Comm_disconnect, .group = 1, .frees_group = true)                                            \
    X(Comm_dup, .group = 1, .created = 2, .is_duplicate = true)                                    \
    X(Comm_dup_with_info, .group = 1, .created = 3, .is_duplicate = true)                          \
    X(Comm_free, .group = 1, .frees_group = true)                                                  \
    X(Comm_idup, .group = 1, .created = 2, .is_duplicate = true, .request = 3)                     \
    X(Comm_idup_with_info, .group = 1, .created = 3, .is_duplicate = true, .request = 4)           \
    X(Comm_set_name, DOES(NAME, FG_MESSAGE), .group = 1)                                           \
    X(Comm_split, .group = 1, .created = 4)                                                        \
    X(Comm_split_type, .group = 1, .created = 5)                                                   \
    X(Dist_graph_create, .group = 1, .created = 9)                                                 \
    X(Dist_graph_create_adjacent, .group = 1, .created = 10)                                       \
    X(Graph_create, .group = 1, .created = 6)                                                      \
    X(Intercomm_create, .group = 1, .created = 6)                                                  \
    X(Intercomm_create_from_groups, .has_unknown_members = true, .created = 9,                     \
      .is_duplicate = true)                                                                        \
    X(Intercomm_merge, .group = 1, .created = 3)                                                   \
    X(File_open, .group = 1, .makes = FG_MPI_FILE, .created = 5)                                   \
    X(File_close, ON_FILE, .frees_group = true)                                                    \
    X(File_preallocate, ON_FILE)                                                                   \
    X(File_read_all_end, ON_FILE)                                                                  \
    X(File_read_at_all_end, ON_FILE)                                                               \
    X(File_read_ordered_end, ON_FILE)                                                              \
    X(File_seek_shared, ON_FILE)                                                                   \
    X(File_set_atomicity, ON_FILE)                                                                 \
    X(File_set_info, ON_FILE)                                                                      \
    X(File_set_size, ON_FILE)                                                                      \
    X(File_set_view, ON_FILE)                                                                      \
    X(File_sync, ON_FILE)                                                                          \
    X(File_write_all_end, ON_FILE)                                                                 \
    X(File_write_at_all_end, ON_FILE)                                                              \
    X(File_write_ordered_end, ON_FILE)                                                             \
    X(Win_create_dynamic, .group = 2, .makes = FG_MPI_WINDOW, .created = 3)                        \
    X(Win_fence, WINDOW(2))                                                                        \
    X(Win_free, WINDOW(1), .frees_group = true)                                                    \
    X(Win_start, .kind = FG_MESSAGE, WINDOW(3))                                                    \
    X(Win_complete, .kind = FG_MESSAGE, WINDOW(1))                                                 \
    X(Win_wait, .kind = FG_MESSAGE, WINDOW(1))                                                     \
    X(Win_lock, DOES(LOCK, FG_LOCK), WINDOW(4), .peer = 2)                                         \
    X(Win_lock_all, DOES(LOCK, FG_LOCK), WINDOW(2))                                                \
    X(Win_flush, DOES(FLUSH, FG_LOCK), WINDOW(2), .peer = 1)                                       \
    X(Win_flush_all, DOES(FLUSH, FG_LOCK), WINDOW(1))                                              \
    X(Win_unlock, DOES(UNLOCK, FG_LOCK), WINDOW(2), .peer = 1)                                     \
    X(Win_unlock_all, DOES(UNLOCK, FG_LOCK), WINDOW(1))                                            \
    X(Probe, DOES(PROBE, FG_RECEIVE), .peer = 1, .tag = 2, .group = 3)                             \
    X(Iprobe, DOES(PROBE, FG_RECEIVE), .peer = 1, .tag = 2, .group = 3, .flag = 4)                 \
    X(Mprobe, .kind = FG_RECEIVE, .peer = 1, .tag = 2, .group = 3)                                 \
    X(Improbe, .kind = FG_RECEIVE, .peer = 1, .tag = 2, .group = 3, .flag = 4)                     \
    X(Start, DOES(RESTART, FG_MESSAGE), .request = 1)                                              \
    X(Startall, DOES(RESTART, FG_MESSAGE), .request_count = 1, .request = 2)                       \
    X(Request_free, DOES(DISCARD, FG_MESSAGE), .request = 1)                                       \
    X(Wait, DOES(COMPLETE, FG_MESSAGE), .request = 1, .completes_all = true)                       \
    X(Waitall, REQUESTS, .completes_all = true)                                                    \
    X(Waitany, REQUESTS)                                                                           \
    X(Waitsome, REQUESTS)                                                                          \
    X(Test, DOES(COMPLETE, FG_MESSAGE), .request = 1, .flag = 2, .completes_all = true)            \
    X(Testall, REQUESTS, .flag = 3, .completes_all = true)                                         \
    X(Testany, REQUESTS, .flag = 4)                                                                \
    X(Testsome, REQUESTS, .flag = 3)                                                               \
    X(Finalize, .kind = FG_SHUTDOWN)

#define AS_INDEX(name, ...) INDEX_##name,
enum {
    EACH_WITH_COUNTS(AS_INDEX) EACH_WITHOUT_COUNTS(AS_INDEX)
};

#define AS_FUNCTION(name, ...) {"MPI_" #name, __VA_ARGS__},
static const struct fg_mpi_function functions[] = {EACH_WITH_COUNTS(AS_FUNCTION)
                                                       EACH_WITHOUT_COUNTS(AS_FUNCTION)};

/* Fortran's bindings and profilers call the PMPI names. */
enum {
    PROFILING = 1,
    LARGE_COUNTS = 2,
    VARIANTS = 4
};
#define TWO_VARIANTS(Y, name) Y(MPI_##name, name, 0) Y(PMPI_##name, name, PROFILING)
#define FOUR_VARIANTS(Y, name)                                                                     \
    TWO_VARIANTS(Y, name)                                                                          \
    Y(MPI_##name##_c, name, LARGE_COUNTS) Y(PMPI_##name##_c, name, PROFILING | LARGE_COUNTS)

static struct fg_diversion rows[FG_COUNT(functions) * VARIANTS];

#define WRAPPER(symbol, name, variant)                                                             \
    static int wrap_##symbol(FG_MPI_PARAMETERS)                                                    \
    {                                                                                              \
        fg_mpi_entry = (struct fg_mpi_entry){&functions[INDEX_##name],                             \
                                             rows[INDEX_##name * VARIANTS + (variant)].real,       \
                                             ((variant) & LARGE_COUNTS) != 0, FG_CALLER};          \
        return fg_mpi_track(a, b, c, d, e, f, g, h, i, j, k, l);                                   \
    }
#define AS_TWO_WRAPPERS(name, ...) TWO_VARIANTS(WRAPPER, name)
#define AS_FOUR_WRAPPERS(name, ...) FOUR_VARIANTS(WRAPPER, name)
EACH_WITH_COUNTS(AS_FOUR_WRAPPERS)
EACH_WITHOUT_COUNTS(AS_TWO_WRAPPERS)

/* A profiler defines some of the MPI names too. It loads first, so it gets those rows. */
static void fill_rows(const struct fg_object *object, const struct fg_object *before_new)
{
    (void)before_new;
    (void)object;
    /* Filled at run time: a static table of addresses would need relocating in every process. */
#define FILL(symbol, function, variant)                                                            \
    rows[INDEX_##function * VARIANTS + (variant)].name = #symbol;                                  \
    rows[INDEX_##function * VARIANTS + (variant)].wrapper = wrap_##symbol;
#define FILL_TWO(name, ...) TWO_VARIANTS(FILL, name)
#define FILL_FOUR(name, ...) FOUR_VARIANTS(FILL, name)
    EACH_WITH_COUNTS(FILL_FOUR)
    EACH_WITHOUT_COUNTS(FILL_TWO)
}

const struct fg_adapter fg_mpi_calls = {"MPI_Finalize", FG_FOR_STALLS,
                                        rows,           FG_COUNT(rows),
                                        fill_rows,      .catch_up = fg_mpi_groups_begin};
