/* Hooks fi_getinfo under --assume, for a job that starts libfabric without MPI. The libfabric on
 * this machine may be harmless where the cluster's is not. */
#include "adapters/adapters.h"
#include "adapters/mpi_start.h"
#include "verdict/assumption.h"

typedef uintptr_t word;

static struct fg_diversion row;

static int get_info(word a, word b, word c, word d, word e, word f)
{
    const int result = ((typeof(&get_info))row.real)(a, b, c, d, e, f);
    if (!fg_mpi_is_starting()) /* In that case the message should name MPI_Init. */
        fg_assumption_begin_hazard("fi_getinfo");
    return result;
}

static struct fg_diversion row = {.name = "fi_getinfo", .wrapper = get_info};

const struct fg_adapter fg_libfabric_start = {"fi_getinfo", FG_FOR_ASSUME, &row, .row_count = 1};
