/* Hooks the C functions behind hvd.init(), in every guarded process. */
#include "adapters/adapters.h"
#include "adapters/mpi/start.h"
#include "loader/dynamic.h"
#include "output/enter.h"
#include "stalls/calls/tracker.h"
#include "stalls/watchdog.h"
#include "verdict/assumption.h"

/* Horovod has one library for each framework, so each function gets two rows. */
#define EACH_ROW(X)                                                                                \
    X(0, horovod_init)                                                                             \
    X(1, horovod_init)                                                                             \
    X(2, horovod_init_multi_comm)                                                                  \
    X(3, horovod_init_multi_comm)

static struct fg_diversion rows[4];

static bool has_gloo_launcher(void)
{
    return fg_getenv("HOROVOD_GLOO_RENDEZVOUS_PORT");
}

static uint64_t gloo_restart_conditions(bool is_launched)
{
    if (fg_env_equals("HOROVOD_ELASTIC", "1"))
        return FG_IF_GLOO | FG_IF_ELASTIC | FG_IF_UNDECIDED;
    if (!is_launched || fg_env_equals("HOROVOD_SIZE", "1"))
        return FG_IF_GLOO | FG_IF_ALONE | FG_IF_UNDECIDED;
    return FG_IF_GLOO | FG_IF_READMITS_ALL;
}

static const struct fg_rendezvous *rendezvous(void)
{
    static const struct fg_rendezvous gloo = {
        "HOROVOD_GLOO_RENDEZVOUS_ADDR HOROVOD_GLOO_RENDEZVOUS_PORT HOROVOD_RANK ",
        has_gloo_launcher,
        gloo_restart_conditions,
    };
    const char *controller = fg_getenv("HOROVOD_CONTROLLER");
    return controller && (controller[0] | 32) == 'g' ? &gloo : &fg_mpi_rendezvous;
}

/* Up to Horovod 0.22 the function returns nothing, and its Python caller checks nothing. */
static bool returns_result(const struct fg_diversion *row)
{
    struct fg_extent library;
    FG_SCOPED const struct fg_held held = fg_enter();
    return !fg_object_at((uintptr_t)row->real, &library) ||
           fg_object_lookup(&library.object, "horovod_init_multi_comm", false);
}

/* Makes the ctypes call that we are in raise a ValueError as it returns. Takes the GIL. */
static void raise_on_return(void)
{
#define FIND(name) ((void *)fg_lookup(name, false))
    int (*take_gil)(void) = FIND("PyGILState_Ensure");
    void (*release_gil)(int state) = FIND("PyGILState_Release");
    unsigned long (*own_id)(void) = FIND("PyThread_get_thread_ident");
    void *(*new_class)(const char *name, void *base, void *members) = FIND("PyErr_NewException");
    int (*raise_in)(unsigned long thread, void *class) = FIND("PyThreadState_SetAsyncExc");
    void *const *value_error = FIND("PyExc_ValueError");
#undef FIND
    if (!fg_python_own_thread() || !take_gil || !release_gil || !own_id || !new_class ||
        !raise_in || !value_error)
        return;
    const int state = take_gil();
    raise_in(own_id(), new_class("forkguard.HorovodStartRefused", *value_error, NULL));
    release_gil(state);
}

/* Returns an int, which is what ctypes reads: a bool would leave the upper bits undefined. */
static int start(const struct fg_diversion *row, fg_word a, fg_word b, fg_word c, fg_word d,
                 fg_word e)
{
    if (!fg_restart_review_start(rendezvous(), row->name)) {
        if (!returns_result(row))
            raise_on_return();
        return false;
    }
    /* Not a bool: old releases return nothing, and the compiler would assume 0 or 1. */
    uint8_t (*real)(fg_word, fg_word, fg_word, fg_word, fg_word) = row->real;
    fg_watchdog_start();
    const struct fg_call call = {.name = "hvd.init", .kind = FG_START, .peer = -1};
    struct fg_call_slot *slot = fg_call_begin(call, FG_CALLER);
    const bool has_started = real(a, b, c, d, e) || !returns_result(row);
    if (has_started)
        fg_assumption_begin_hazard("hvd.init");
    fg_call_end(slot, !has_started);
    return has_started;
}

#define AS_WRAPPER(index, name)                                                                    \
    static int name##_##index(fg_word a, fg_word b, fg_word c, fg_word d, fg_word e)               \
    {                                                                                              \
        return start(&rows[index], a, b, c, d, e);                                                 \
    }
EACH_ROW(AS_WRAPPER)

#define AS_ROW(index, symbol) {.name = #symbol, .wrapper = symbol##_##index},
static struct fg_diversion rows[] = {EACH_ROW(AS_ROW)};

static bool is_running(void)
{
    for (struct fg_object object = {0}; fg_object_next(&object, false);) {
        bool (*query)(void) = (void *)fg_object_lookup(&object, "horovod_is_initialized", false);
        if (query && query())
            return true;
    }
    return false;
}

static void catch_up(void)
{
    if (is_running())
        fg_restart_note_started(rendezvous());
}

const struct fg_adapter fg_horovod_start = {
    "horovod_init", FG_FOR_RESTARTS,      rows,
    FG_COUNT(rows), .catch_up = catch_up, .is_running = is_running};
