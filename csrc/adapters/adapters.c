#include "adapters/adapters.h"

#include "base/settings.h"
#include "loader/dynamic.h"

extern const struct fg_adapter fg_mpi_start, fg_mpi_calls, fg_horovod_start, fg_horovod_calls,
    fg_libfabric_start, fg_openmp, fg_cuda, fg_nccl, fg_cuda_syncs, fg_torch_waits, fg_torch_rank,
    fg_torch_world_end;
static const struct fg_adapter *const adapters[] = {
    &fg_mpi_start,       &fg_mpi_calls,   &fg_horovod_start, &fg_horovod_calls,
    &fg_libfabric_start, &fg_openmp,      &fg_cuda,          &fg_nccl,
    &fg_cuda_syncs,      &fg_torch_waits, &fg_torch_rank,    &fg_torch_world_end};

static bool is_attached[FG_COUNT(adapters)], can_join_job;

static bool is_on(enum fg_feature feature)
{
    return feature == FG_FOR_FORKS || feature == FG_FOR_RESTARTS ||
           (feature == FG_FOR_STALLS && fg_settings.stall_after_ms) ||
           (feature == FG_FOR_ASSUME && fg_settings.profile_name);
}

void fg_adapters_attach(const struct fg_object *before_new)
{
    struct fg_dynamic dynamic;
    for (struct fg_object object = *before_new; fg_object_next(&object, true);) {
        if (!fg_dynamic_read(&object, true, &dynamic))
            continue;
        for (size_t i = 0; i < FG_COUNT(adapters); i++) {
            if (is_on(adapters[i]->feature) && fg_dynamic_lookup(&dynamic, adapters[i]->symbol)) {
                if (adapters[i]->attach)
                    adapters[i]->attach(&object, before_new);
                fg_divert(&object, before_new, adapters[i]->rows, adapters[i]->row_count);
                is_attached[i] = true;
                can_join_job |= adapters[i]->is_running != NULL;
            }
        }
    }
}

void fg_adapters_after_attach(void)
{
    for (size_t i = 0; i < FG_COUNT(adapters); i++) {
        if (is_attached[i] && adapters[i]->after_attach)
            adapters[i]->after_attach();
    }
}

void fg_adapters_catch_up(enum fg_feature feature)
{
    for (size_t i = 0; i < FG_COUNT(adapters); i++) {
        if (is_attached[i] && adapters[i]->feature == feature && adapters[i]->catch_up)
            adapters[i]->catch_up();
    }
}

void fg_adapters_before_fork(void)
{
    for (size_t i = 0; i < FG_COUNT(adapters); i++) {
        if (is_attached[i] && adapters[i]->before_fork)
            adapters[i]->before_fork();
    }
}

FG_RUN_BY_CHILD void fg_adapters_in_child(void)
{
    for (size_t i = 0; i < FG_COUNT(adapters); i++) {
        if (is_attached[i] && adapters[i]->in_child)
            adapters[i]->in_child();
    }
}

bool fg_adapters_can_join_job(void)
{
    return can_join_job;
}

bool fg_adapters_any_running(void)
{
    for (size_t i = 0; i < FG_COUNT(adapters); i++) {
        if (is_attached[i] && adapters[i]->is_running && adapters[i]->is_running())
            return true;
    }
    return false;
}
