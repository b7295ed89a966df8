#include "adapters/adapters.h"

#include "adapters/horovod.h"
#include "adapters/libfabric.h"
#include "adapters/mpi_calls.h"
#include "adapters/mpi_groups.h"
#include "adapters/start_horovod.h"
#include "adapters/start_mpi.h"
#include "base/settings.h"
#include "loader/dynamic.h"

static const struct fg_adapter {
    char symbol[28]; /* An object that defines this symbol gets the hooks. */
    enum fg_feature feature;
    /* May be called again for the same object. Its callers come after "before_new". */
    void (*attach)(const struct fg_object *object, const struct fg_object *before_new);

    /* These are optional, and run without the lock. See the functions in adapters.h. */
    void (*after_attach)(void);
    void (*catch_up)(void);
    bool (*is_running)(void);
} adapters[] = {
    {"MPI_Init", FG_FOR_RESTARTS, fg_mpi_start_attach, .catch_up = fg_mpi_start_catch_up,
     .is_running = fg_mpi_is_running},
    {"MPI_Finalize", FG_FOR_STALLS, fg_mpi_calls_consider, .catch_up = fg_mpi_groups_begin},
    {"horovod_init", FG_FOR_RESTARTS, fg_horovod_start_attach,
     .catch_up = fg_horovod_start_catch_up, .is_running = fg_horovod_is_running},
    {"horovod_shutdown", FG_FOR_STALLS, fg_horovod_consider, .after_attach = fg_horovod_prepare},
    {"fi_getinfo", FG_FOR_ASSUME, .attach = fg_libfabric_attach},
};

static bool is_attached[FG_COUNT(adapters)], can_join_job;

static bool is_on(enum fg_feature feature)
{
    return feature == FG_FOR_RESTARTS || (feature == FG_FOR_STALLS && fg_settings.stall_after_ms) ||
           (feature == FG_FOR_ASSUME && fg_settings.profile_name);
}

void fg_adapters_attach(const struct fg_object *before_new)
{
    struct fg_dynamic dynamic;
    for (struct fg_object object = *before_new; fg_object_next(&object, true);) {
        if (!fg_dynamic_read(&object, true, &dynamic))
            continue;
        for (size_t i = 0; i < FG_COUNT(adapters); i++) {
            if (is_on(adapters[i].feature) && fg_dynamic_lookup(&dynamic, adapters[i].symbol)) {
                adapters[i].attach(&object, before_new);
                is_attached[i] = true;
                can_join_job |= adapters[i].is_running != NULL;
            }
        }
    }
}

void fg_adapters_after_attach(void)
{
    for (size_t i = 0; i < FG_COUNT(adapters); i++) {
        if (is_attached[i] && adapters[i].after_attach)
            adapters[i].after_attach();
    }
}

void fg_adapters_catch_up(enum fg_feature feature)
{
    for (size_t i = 0; i < FG_COUNT(adapters); i++) {
        if (is_attached[i] && adapters[i].feature == feature && adapters[i].catch_up)
            adapters[i].catch_up();
    }
}

bool fg_adapters_can_join_job(void)
{
    return can_join_job;
}

bool fg_adapters_any_running(void)
{
    for (size_t i = 0; i < FG_COUNT(adapters); i++) {
        if (is_attached[i] && adapters[i].is_running && adapters[i].is_running())
            return true;
    }
    return false;
}
