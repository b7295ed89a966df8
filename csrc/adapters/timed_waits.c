/* Functions that wait for other ranks without being a call of their own: CUDA's synchronisations,
 * and torch's C++ code, which DDP and compiled graphs use. Their time goes into the pace, and their
 * return shows progress. A C++ exception may pass through these wrappers. */
#include "adapters/adapters.h"
#include "stalls/calls/gpu.h"
#include "stalls/calls/pace.h"
#include "stalls/calls/tracker.h"

#define PARAMETERS fg_word a, fg_word b, fg_word c, fg_word d, fg_word e
#define CALL(row) ((fg_word (*)(PARAMETERS))(row).real)(a, b, c, d, e)

static struct fg_diversion cuda_rows[5], torch_rows[3];

#define CUDA_SYNC(row)                                                                             \
    static fg_word sync_##row(PARAMETERS)                                                          \
    {                                                                                              \
        if (!fg_gpu_calls.has_groups)                                                              \
            return CALL(cuda_rows[row]);                                                           \
        const int64_t began_ns = fg_coarse_ns();                                                   \
        const fg_word result = CALL(cuda_rows[row]);                                               \
        fg_pace_add_wait(began_ns);                                                                \
        if (row < 3) {                                                                             \
            fg_untracked_progress.gpu_syncs++;                                                     \
            fg_log_note_gpu_sync();                                                                \
        }                                                                                          \
        return result;                                                                             \
    }
CUDA_SYNC(0)
CUDA_SYNC(1)
CUDA_SYNC(2)
CUDA_SYNC(3)
CUDA_SYNC(4)

/* The first three wait for the GPU. A copy does so only for some kinds of memory. */
static void fill_cuda_rows(const struct fg_object *object, const struct fg_object *before_new)
{
    (void)object, (void)before_new;
    if (cuda_rows[0].name)
        return;
    cuda_rows[0] = (struct fg_diversion){.name = "cudaStreamSynchronize", .wrapper = sync_0};
    cuda_rows[1] = (struct fg_diversion){.name = "cudaDeviceSynchronize", .wrapper = sync_1};
    cuda_rows[2] = (struct fg_diversion){.name = "cudaEventSynchronize", .wrapper = sync_2};
    cuda_rows[3] = (struct fg_diversion){.name = "cudaMemcpy", .wrapper = sync_3};
    cuda_rows[4] = (struct fg_diversion){.name = "cudaMemcpyAsync", .wrapper = sync_4};
}

const struct fg_adapter fg_cuda_syncs = {"cudaStreamSynchronize", FG_FOR_STALLS, cuda_rows,
                                         FG_COUNT(cuda_rows), .attach = fill_cuda_rows};

#define TORCH_WAIT(row)                                                                            \
    static fg_word wait_##row(PARAMETERS)                                                          \
    {                                                                                              \
        const int64_t began_ns = fg_coarse_ns();                                                   \
        const fg_word result = CALL(torch_rows[row]);                                              \
        fg_pace_add_wait(began_ns);                                                                \
        fg_untracked_progress.calls++;                                                             \
        return result;                                                                             \
    }
TORCH_WAIT(0)
TORCH_WAIT(1)

static fg_word enqueue_on_gloo(PARAMETERS)
{
    if (!fg_call_is_nested(FG_CALLER))
        fg_pace_step();
    fg_untracked_progress.calls++;
    return CALL(torch_rows[2]);
}

#define FINISH_BACKWARD "_ZN4c10d7Reducer17finalize_backwardEv"

static void fill_torch_rows(const struct fg_object *object, const struct fg_object *before_new)
{
    (void)object, (void)before_new;
    if (torch_rows[0].name)
        return;
    torch_rows[0] = (struct fg_diversion){.name = FINISH_BACKWARD, .wrapper = wait_0};
    torch_rows[1] = (struct fg_diversion){
        .name = "_ZN4c10d4Work4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE",
        .wrapper = wait_1};
    torch_rows[2] = (struct fg_diversion){
        .name = "_ZN4c10d16ProcessGroupGloo7enqueueEN3c1013intrusive_ptrINS0_9AsyncWorkENS1_"
                "6detail34intrusive_target_default_null_typeIS3_EEEE",
        .wrapper = enqueue_on_gloo};
}

const struct fg_adapter fg_torch_waits = {FINISH_BACKWARD, FG_FOR_STALLS, torch_rows,
                                          FG_COUNT(torch_rows), .attach = fill_torch_rows};
