#include "adapters/libfabric.h"

#include "adapters/start_mpi.h"
#include "loader/divert.h"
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

void fg_libfabric_attach(const struct fg_object *object, const struct fg_object *before_new)
{
    fg_divert(object, before_new, &row, 1);
}
