/* Hooks fi_getinfo under --assume, for a job that starts libfabric without MPI. The libfabric on
 * this machine may be harmless where the cluster's is not. */
#include "adapters/adapters.h"
#include "adapters/mpi/start.h"
#include "verdict/assumption.h"

static struct fg_diversion row;

static int get_info(fg_word a, fg_word b, fg_word c, fg_word d, fg_word e, fg_word f)
{
    const int result = ((typeof(&get_info))row.real)(a, b, c, d, e, f);
    if (!fg_mpi_is_starting()) /* In that case the message should name MPI_Init. */
        fg_assumption_begin_hazard("fi_getinfo");
    return result;
}

static struct fg_diversion row = {.name = "fi_getinfo", .wrapper = get_info};

const struct fg_adapter fg_libfabric_start = {"fi_getinfo", FG_FOR_ASSUME, &row, .row_count = 1};
