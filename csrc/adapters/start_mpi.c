#include "hooks/starts.h"

#include "adapters/mpi_groups.h"
#include "base/settings.h"
#include "hooks/lifecycle.h"
#include "hooks/python_hooks.h"
#include "hooks/restart.h"
#include "loader/divert.h"
#include "loader/dynamic.h"
#include "stacks/python/interpreter.h"
#include "stalls/call_tracker.h"
#include "stalls/libc_calls.h"
#include "stalls/watchdog.h"
#include "verdict/assumption.h"

/* Horovod has one library for each framework, and each has these functions. */
#define EACH_HOROVOD_ROW(X)                                                                        \
    X(0, horovod_init)                                                                             \
    X(1, horovod_init)                                                                             \
    X(2, horovod_init_multi_comm)                                                                  \
    X(3, horovod_init_multi_comm)

static struct fg_diversion mpi_rows[2], horovod_rows[4], fabric_row;
static bool is_starting_mpi;

/* MPI_ERR_OTHER */
static int mpi_failure(void)
{
    return fg_mpi_has_standard_abi() || fg_lookup("ompi_mpi_comm_world", false) ? 16 : 15;
}

#define CALLER ((uintptr_t)__builtin_return_address(0))

static struct fg_lane *enter(const char *name, uintptr_t caller)
{
    fg_watchdog_start();
    const struct fg_step step = {.name = name, .kind = FG_START, .peer = -1};
    return fg_call_enter(step, caller, (uintptr_t)__builtin_frame_address(0));
}

static int start_mpi(const struct fg_diversion *row, uintptr_t caller, int *count,
                     char ***arguments, int required, int *provided)
{
    if (!fg_restart_may_start_mpi(row->name))
        return mpi_failure();
    int (*real)(int *, char ***, int, int *) = row->real; /* MPI_Init ignores the last two. */
    struct fg_lane *lane = enter("MPI_Init", caller);
    is_starting_mpi = true;
    const int result = real(count, arguments, required, provided);
    is_starting_mpi = false;
    fg_call_leave(lane, result != 0);
    if (result == 0)
        fg_assumption_begin_hazard("MPI_Init");
    if (fg_settings.stall_after_ms)
        fg_mpi_groups_begin();
    return result;
}

static int mpi_init(int *count, char ***arguments)
{
    return start_mpi(&mpi_rows[0], CALLER, count, arguments, 0, NULL);
}

static int mpi_init_thread(int *count, char ***arguments, int required, int *provided)
{
    return start_mpi(&mpi_rows[1], CALLER, count, arguments, required, provided);
}

typedef uintptr_t word;

/* Up to Horovod 0.22 the function returns nothing, and Python checks nothing. */
static bool returns_result(const struct fg_diversion *row)
{
    struct fg_extent library;
    const struct fg_held held = fg_enter();
    const bool is_found = fg_object_at((uintptr_t)row->real, &library);
    const bool is_new =
        !is_found || fg_object_lookup(&library.object, "horovod_init_multi_comm", false);
    fg_unlock(held);
    return is_new;
}

/* An int, which is what ctypes reads: a bool would leave its upper bits undefined. */
static int start_horovod(const struct fg_diversion *row, word a, word b, word c, word d, word e)
{
    if (!fg_restart_may_start_horovod(row->name)) {
        if (!returns_result(row))
            fg_python_raise_on_return("forkguard.HorovodStartRefused");
        return false;
    }
    /* Not a bool, which the compiler would trust a leftover register to be. */
    uint8_t (*real)(word, word, word, word, word) = row->real;
    struct fg_lane *lane = enter("hvd.init", 0);
    const bool has_started = real(a, b, c, d, e) || !returns_result(row);
    if (has_started)
        fg_assumption_begin_hazard("hvd.init");
    fg_call_leave(lane, !has_started);
    return has_started;
}

#define AS_WRAPPER(index, name)                                                                    \
    static int name##_##index(word a, word b, word c, word d, word e)                              \
    {                                                                                              \
        return start_horovod(&horovod_rows[index], a, b, c, d, e);                                 \
    }
EACH_HOROVOD_ROW(AS_WRAPPER)

#define AS_ROW(index, symbol) {.name = #symbol, .wrapper = symbol##_##index},
static struct fg_diversion horovod_rows[] = {EACH_HOROVOD_ROW(AS_ROW)};
static struct fg_diversion mpi_rows[] = {
    {.name = "MPI_Init", .wrapper = mpi_init},
    {.name = "MPI_Init_thread", .wrapper = mpi_init_thread},
};

/* A job may start libfabric by itself. This runner's is harmless; the cluster's may not be. */
static int start_fabric(word a, word b, word c, word d, word e, word f)
{
    const int result =
        ((int (*)(word, word, word, word, word, word))fabric_row.real)(a, b, c, d, e, f);
    if (!is_starting_mpi)
        fg_assumption_begin_hazard("fi_getinfo");
    return result;
}
static struct fg_diversion fabric_row = {.name = "fi_getinfo", .wrapper = start_fabric};

bool fg_starts_are_possible(void)
{
    return mpi_rows[0].real || horovod_rows[0].real;
}

void fg_starts_consider(const struct fg_object *object, const struct fg_object *before_new)
{
    struct fg_dynamic dynamic;
    if (!fg_dynamic_read(object, true, &dynamic))
        return;
    if (fg_dynamic_lookup(&dynamic, "MPI_Init"))
        fg_divert(object, before_new, mpi_rows, FG_COUNT(mpi_rows));
    if (fg_assumption_name() && fg_dynamic_lookup(&dynamic, fabric_row.name))
        fg_divert(object, before_new, &fabric_row, 1);
    if (fg_dynamic_lookup(&dynamic, "horovod_init"))
        fg_divert(object, before_new, horovod_rows, FG_COUNT(horovod_rows));
    if (fg_settings.is_watched && (fg_python.start || fg_starts_are_possible()))
        fg_libc_calls_divert(); /* This process may get a watchdog. */
}
