#include "adapters/mpi/start.h"

#include "adapters/adapters.h"
#include "adapters/mpi/groups.h"
#include "adapters/mpi/handles.h"
#include "base/settings.h"
#include "loader/dynamic.h"
#include "stalls/calls/tracker.h"
#include "stalls/watchdog.h"
#include "verdict/assumption.h"

static struct fg_diversion rows[4];
static bool is_starting;

static bool has_launcher(void)
{
    /* Open MPI sets the PMIx variables in a singleton too, as it starts. */
    return fg_getenv("OMPI_COMM_WORLD_RANK") || fg_getenv("PMI_FD") || fg_getenv("PMI_PORT") ||
           (fg_getenv("PMIX_RANK") && !fg_env_equals("OMPI_MCA_ess", "singleton"));
}

static uint64_t restart_conditions(bool is_launched)
{
    /* While this socket is open, MPICH's launcher lets the ranks start again, if all of them do. */
    const char *fd = fg_getenv("PMI_FD");
    struct stat status;
    const bool readmits_all =
        fd && fg_fstat((int)fg_parse_number(fd, NULL), &status) && S_ISSOCK(status.st_mode);
    if (!is_launched || (readmits_all && fg_env_equals("PMI_SIZE", "1")))
        return FG_IF_ALONE | FG_IF_UNDECIDED;
    return readmits_all ? FG_IF_READMITS_ALL : 0;
}

const struct fg_rendezvous fg_mpi_rendezvous = {
    "PMIX_NAMESPACE PMIX_RANK OMPI_COMM_WORLD_RANK PMI_RANK PMI_FD PMI_PORT PMI_ID SLURM_STEP_ID ",
    has_launcher,
    restart_conditions,
};

/* The value of MPI_ERR_OTHER in the loaded library. */
static int err_other(void)
{
    return fg_mpi_has_standard_abi() || fg_lookup("ompi_mpi_comm_world", false) ? 16 : 15;
}

static int start(const struct fg_diversion *row, struct fg_caller caller, int *count,
                 char ***arguments, int required, int *provided)
{
    int (*real)(int *, char ***, int, int *) = row->real; /* MPI_Init ignores the last two. */
    if (is_starting) /* One of these functions may call another. */
        return real(count, arguments, required, provided);
    if (!fg_restart_review_start(&fg_mpi_rendezvous, row->name + (row->name[0] == 'P')))
        return err_other();
    fg_watchdog_start();
    struct fg_call_slot *slot =
        fg_call_begin((struct fg_call){.name = "MPI_Init", .kind = FG_START, .peer = -1}, caller);
    is_starting = true;
    const int result = real(count, arguments, required, provided);
    is_starting = false;
    fg_call_end(slot, result != 0);
    if (result == 0)
        fg_assumption_begin_hazard("MPI_Init");
    if (fg_settings.stall_after_ms)
        fg_mpi_groups_begin();
    return result;
}

#define WRAPPER(row)                                                                               \
    static int start_##row(int *count, char ***arguments, int required, int *provided)             \
    {                                                                                              \
        return start(&rows[row], FG_CALLER, count, arguments, required, provided);                 \
    }
WRAPPER(0)
WRAPPER(1)
WRAPPER(2)
WRAPPER(3)

/* Fortran's bindings call the PMPI names. */
static struct fg_diversion rows[] = {
    {.name = "MPI_Init", .wrapper = start_0},
    {.name = "MPI_Init_thread", .wrapper = start_1},
    {.name = "PMPI_Init", .wrapper = start_2},
    {.name = "PMPI_Init_thread", .wrapper = start_3},
};

static bool query_flag(const char *function)
{
    int (*query)(int *) = (void *)fg_lookup(function, false);
    int flag = 0;
    return query && query(&flag) == 0 && flag;
}

static void catch_up(void)
{
    if (query_flag("PMPI_Initialized"))
        fg_restart_note_started(&fg_mpi_rendezvous);
}

static bool is_running(void)
{
    return query_flag("PMPI_Initialized") && !query_flag("PMPI_Finalized");
}

bool fg_mpi_is_starting(void)
{
    return is_starting;
}

const struct fg_adapter fg_mpi_start = {
    "MPI_Init",     FG_FOR_RESTARTS,      rows,
    FG_COUNT(rows), .catch_up = catch_up, .is_running = is_running};
