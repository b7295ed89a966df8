/* Catches a child that opens a parallel region on a pool of GNU OpenMP's that it inherited.
 *
 * A pool belongs to the thread that opened its first region, so only the forking thread's matters.
 * libgomp keeps a pointer to it in thread-local storage. If that is cleared, the next region makes
 * a new pool, which is the cure of --mode fix. The region then runs on as many threads as it asked
 * for, so code that divides its work by that number still gets the right values. */
#include "adapters/adapters.h"
#include "base/settings.h"
#include "loader/dynamic.h"
#include "loader/real.h"
#include "output/deduplication.h"
#include "output/enter.h"
#include "stacks/memory.h"
#include "threads/trip.h"

/* Wheels bring their own copies of libgomp, each with its own pools. */
#define EACH_COPY(X) X(0) X(1) X(2) X(3) X(4) X(5)
#define MAX_COPIES 6
#define MAX_VARIABLES 4
#define THREAD_STATE_BYTES 160

/* The third argument of each is the number of threads, or 0 for the default. */
#define EACH_ENTRY(X, copy)                                                                        \
    X(copy, 0, GOMP_parallel)                                                                      \
    X(copy, 1, GOMP_parallel_start)                                                                \
    X(copy, 2, GOMP_parallel_sections)                                                             \
    X(copy, 3, GOMP_parallel_reductions)                                                           \
    X(copy, 4, GOMP_parallel_loop_static)                                                          \
    X(copy, 5, GOMP_parallel_loop_dynamic)                                                         \
    X(copy, 6, GOMP_parallel_loop_guided)                                                          \
    X(copy, 7, GOMP_parallel_loop_runtime)                                                         \
    X(copy, 8, GOMP_parallel_loop_nonmonotonic_dynamic)                                            \
    X(copy, 9, GOMP_parallel_loop_nonmonotonic_guided)                                             \
    X(copy, 10, GOMP_parallel_loop_nonmonotonic_runtime)                                           \
    X(copy, 11, GOMP_parallel_loop_maybe_nonmonotonic_runtime)
#define ENTRY_COUNT 12

/* The start of libgomp's struct gomp_thread_pool. */
struct pool {
    uintptr_t members; /* an array of pointers to the threads' thread-local states */
    unsigned capacity, size;
};

struct copy {
    struct fg_object object;
    struct fg_diversion rows[ENTRY_COUNT];
    /* Offsets from the thread pointer: of its variables, and of the pool's pointer once found. */
    intptr_t variables[MAX_VARIABLES], pool_offset;
    size_t variable_count;
};
static struct copy *copies;

/* A bit for each copy in which this thread has a pool whose threads are lost. */
static FG_THREAD_LOCAL uint8_t dead_pools;

static uintptr_t *thread_local_word(intptr_t offset)
{
    return (uintptr_t *)(fg_thread_pointer() + (uintptr_t)offset);
}

static bool is_loaded(const struct copy *copy)
{
    return fg_diversion_is_in_use(&copy->rows[1]);
}

/* The state of a pool's second member points back at the pool, at the same offset as ours. */
static bool is_own_pool(intptr_t variable, size_t field)
{
    const uintptr_t address = fg_word_at((uintptr_t)thread_local_word(variable) + field, false);
    struct pool pool;
    return address && fg_peek(&pool, address, sizeof pool) && pool.size > 1 &&
           pool.size <= pool.capacity &&
           fg_word_at(fg_word_at(pool.members + sizeof address, false) + field, false) == address;
}

/* The pointer's offset differs between releases, so it is searched for. */
static void before_fork(void)
{
    for (struct copy *copy = copies; copy && copy < copies + MAX_COPIES; copy++) {
        for (size_t i = 0; !copy->pool_offset && i < copy->variable_count; i++) {
            for (size_t field = 0; !copy->pool_offset && field < THREAD_STATE_BYTES; field += 8) {
                if (is_own_pool(copy->variables[i], field))
                    copy->pool_offset = copy->variables[i] + (intptr_t)field;
            }
        }
    }
}

static unsigned pool_size(const struct copy *copy)
{
    const uintptr_t address = copy->pool_offset ? *thread_local_word(copy->pool_offset) : 0;
    struct pool pool;
    return address && fg_load(&pool, address, sizeof pool, true) ? pool.size : 0;
}

static void in_child(void)
{
    for (int index = 0; copies && index < MAX_COPIES; index++)
        dead_pools |= (pool_size(&copies[index]) > 1) << index;
}

static int ask(const struct copy *copy, const char *name)
{
    int (*query)(void) = (void *)fg_object_lookup(&copy->object, name, true);
    return query ? query() : 0;
}

/* A nested region starts threads of its own. */
static bool needs_pool(const struct copy *copy, unsigned asked)
{
    return asked != 1 && (asked || ask(copy, "omp_get_max_threads") > 1) &&
           !ask(copy, "omp_get_level") && ask(copy, "omp_get_max_active_levels") > 0 &&
           ask(copy, "omp_get_thread_limit") != 1;
}

static void report(const struct copy *copy, const struct fg_inheritance *child, uint64_t outcome)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    if (outcome & FG_IF_CURED ? !fg_dedup_has_room_in_tree() : !fg_deadlock_claim(child))
        return;
    const int start = fg_inheritance_find_start(child, "OpenMP");
    const struct fg_trip trip = {FG_FORK_DEADLOCK,    child,   "OpenMP", start < 0 ? 0 : start,
                                 pool_size(copy) - 1, outcome, false,    fg_blame_now()};
    const struct fg_site_details *details = fg_trip_describe(&trip);
    fg_record_commit(fg_trip_record(&trip, details));
    fg_trip_print(trip.problem, details);
}

static __attribute__((noinline)) void check_region(int index, unsigned asked)
{
    const struct copy *copy = &copies[index];
    const struct fg_inheritance *child =
        dead_pools & 1 << index && needs_pool(copy, asked) ? fg_inheritance_own() : NULL;
    if (!child || !fg_settings.is_enabled)
        return;
    const enum fg_mode mode = fg_settings.mode;
    if (mode == FG_MODE_FIX) {
        report(copy, child, FG_IF_CURED | FG_IF_FIX_MODE);
        *thread_local_word(copy->pool_offset) = 0;
        dead_pools &= ~(1 << index);
        return;
    }
    if (ask(copy, "omp_get_dynamic")) /* libgomp may choose one thread. An observer can tell. */
        return;
    report(copy, child,
           mode == FG_MODE_RAISE   ? FG_IF_REFUSED
           : mode == FG_MODE_ABORT ? FG_IF_ABORTED
                                   : 0);
    if (mode == FG_MODE_ABORT)
        fg_abort_without_handler();
    if (mode == FG_MODE_RAISE) /* No exception can pass through the region's caller. */
        syscall(SYS_exit_group, 1);
}

#define PARAMETERS                                                                                 \
    fg_word a, fg_word b, fg_word c, fg_word d, fg_word e, fg_word f, fg_word g, fg_word h
#define AS_WRAPPER(copy, row, name)                                                                \
    static fg_word name##_##copy(PARAMETERS)                                                       \
    {                                                                                              \
        return enter_region(a, b, c, d, e, f, g, h, copy, row);                                    \
    }

static __attribute__((noinline)) fg_word enter_region(PARAMETERS, int copy, int row)
{
    if (dead_pools)
        check_region(copy, (unsigned)c);
    return ((fg_word (*)(PARAMETERS))copies[copy].rows[row].real)(a, b, c, d, e, f, g, h);
}

#define WRAPPERS_OF(copy) EACH_ENTRY(AS_WRAPPER, copy)
EACH_COPY(WRAPPERS_OF)

/* Filled in by code, since a static table would need relocating in every process. */
static void fill_rows(void)
{
#define SET_ROW(copy, row, symbol)                                                                 \
    copies[copy].rows[row].name = #symbol;                                                         \
    copies[copy].rows[row].wrapper = symbol##_##copy;
#define SET_ROWS_OF(copy) EACH_ENTRY(SET_ROW, copy)
    EACH_COPY(SET_ROWS_OF)
}

static void attach(const struct fg_object *object, const struct fg_object *before_new)
{
    /* LLVM's and Intel's runtimes have these functions too, and survive a fork. */
    if (fg_object_lookup(object, "__kmpc_fork_call", true))
        return;
    if (!copies && (copies = fg_map(MAX_COPIES * sizeof *copies)))
        fill_rows();
    struct copy *unused = NULL;
    for (struct copy *copy = copies; copy && copy < copies + MAX_COPIES; copy++) {
        if (!is_loaded(copy))
            unused = unused ?: copy;
        else if (copy->object.dynamic == object->dynamic)
            return;
    }
    if (!unused)
        return;
    unused->object = *object;
    unused->pool_offset = 0;
    unused->variable_count = fg_object_tls_offsets(object, unused->variables, MAX_VARIABLES);
    fg_divert(object, before_new, unused->rows, ENTRY_COUNT);
}

const struct fg_adapter fg_openmp = {"GOMP_parallel_start", FG_FOR_FORKS, .attach = attach,
                                     .before_fork = before_fork, .in_child = in_child};
