/* The CUDA runtime may fetch cuInit by cuGetProcAddress, which bypasses our hook. The driver's
 * first thread then shows the line instead. */
#include "adapters/cuda.h"

#include <sys/mman.h>

#include "adapters/adapters.h"
#include "base/process.h"
#include "base/settings.h"
#include "loader/dynamic.h"
#include "output/deduplication.h"
#include "output/enter.h"
#include "threads/census.h"
#include "threads/trip.h"

#define NOT_INITIALIZED 3

static struct fg_diversion row;

/* Shared with the children, so that a parent which fails can print what its child did. */
static struct last_trip {
    pid_t parent;
    struct fg_site_details details;
} *shared FG_WRITTEN_AT_FORK(2);

static pid_t tripped_pid;
static bool has_started;

static int find_start(const struct fg_inheritance *child)
{
    const int by_call = child->table->threadless_start;
    const int by_threads = fg_inheritance_find_start(child, "CUDA");
    return by_threads < 0 || !child->table->starts[by_call].is_unseen ? by_call : by_threads;
}

void fg_cuda_note_refusal(void)
{
    const struct fg_inheritance *child = fg_inheritance_own();
    if (!child || !shared || tripped_pid == child->pid || !fg_settings.is_enabled)
        return;
    FG_SCOPED const struct fg_held held = fg_enter();
    const struct fg_trip trip = {FG_CUDA_AFTER_FORK, child, "CUDA", find_start(child),
                                 .blame = fg_blame_now()};
    tripped_pid = child->pid;
    shared->details = *fg_trip_describe(&trip);
    shared->parent = child->parent;
    if (fg_dedup_has_room_in_tree())
        fg_record_commit(fg_trip_record(&trip, &shared->details));
}

FG_RUN_BY_CHILD bool fg_cuda_note_exit(int status)
{
    if (!shared || !shared->parent || !fg_settings.is_enabled || fg_lock_is_held_here())
        return false;
    const pid_t pid = fg_pid();
    if (pid != tripped_pid && pid != shared->parent)
        return false;
    FG_SCOPED const struct fg_held held = fg_enter();
    if (status)
        fg_trip_print(FG_CUDA_AFTER_FORK, &shared->details);
    return status || fg_dedup_has_room_in_tree();
}

static void note_start(bool is_now)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    has_started = true;
    fg_census_add_threadless((uintptr_t)row.real, is_now);
}

static int wrap_init(unsigned flags)
{
    const int result = ((typeof(&wrap_init))row.real)(flags);
    if (result == NOT_INITIALIZED)
        fg_cuda_note_refusal();
    else if (result == 0 && !has_started)
        note_start(true);
    return result;
}

static struct fg_diversion row = {.name = "cuInit", .wrapper = wrap_init};

/* This query starts nothing: it fails if the driver has not been started. */
static void catch_up(void)
{
    int (*get_state)(int device, unsigned *flags, int *is_active) =
        (void *)fg_lookup("cuDevicePrimaryCtxGetState", false);
    unsigned flags;
    int is_active = 0;
    if (!has_started && !fg_settings.is_preloaded && get_state &&
        get_state(0, &flags, &is_active) == 0 && is_active)
        note_start(false);
}

static void before_fork(void)
{
    void *memory = shared
                       ?: (void *)syscall(SYS_mmap, NULL, sizeof *shared, PROT_READ | PROT_WRITE,
                                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (!shared && memory != MAP_FAILED)
        shared = memory;
}

bool fg_cuda_is_loaded(void)
{
    return row.real;
}

const struct fg_adapter fg_cuda = {"cuInit", FG_FOR_FORKS,         &row,
                                   1,        .catch_up = catch_up, .before_fork = before_fork};
