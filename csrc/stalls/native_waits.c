#include "stalls/native_waits.h"

#include <string.h>

#include "base/procfs.h"
#include "loader/symbols.h"
#include "stacks/thread_dump.h"
#include "stalls/calls/gpu.h"

#define MAX_THREADS 256

enum scope {
    ANY_THREAD,
    CALLER,    /* Another thread may wait there for the whole life of a healthy job. */
    WITH_NCCL, /* only in a process that has a communicator */
    FOR_JAX    /* on any thread, while the caller is inside JAX */
};

/* The first that fits any frame is the wait. A frame fits if its library's name starts with
 * "library", and its symbol has both parts. */
static const struct pattern {
    char library[12], first[24], second[16], name[24];
    uint8_t kind, scope;
} patterns[] = {
    {"", "_ZN4c10d7Reducer", "", "DDP's allreduce", FG_OWN_CALLS, ANY_THREAD},
    {"", "_ZN4c10d", "Store", "a store's wait", FG_COLLECTIVE, CALLER},
    {"libcuda", "", "", "CUDA", FG_GPU, WITH_NCCL},
    {"", "_ZN4c10d", "Work", "a torch collective", FG_OWN_CALLS, ANY_THREAD},
    {"", "_ZN4c10d", "ProcessGroup", "a torch collective", FG_OWN_CALLS, CALLER},
    {"", "_ZN5torch8autograd", "Engine", "", 0, CALLER}, /* Its future is the backward pass. */
    {"", "_ZN3c106ivalue6Future", "wait", "a future's wait", FG_OWN_CALLS, CALLER},
    {"", "PythonFutureWrapper", "wait", "a future's wait", FG_OWN_CALLS, CALLER},
    {"", "_ZN3xla", "WaitAtBarrier", "JAX's barrier", FG_COLLECTIVE, CALLER},
    {"", "_ZN3xla3cpu", "Gloo", "a JAX collective", FG_COLLECTIVE, FOR_JAX},
    {"", "BlockUntilReady", "", "JAX", FG_GPU, WITH_NCCL},
};

static bool fits(const struct pattern *pattern, const struct fg_native_stack *stack)
{
    for (size_t i = 0; i < stack->depth; i++) {
        if (strstr(stack->symbols[i], pattern->first) &&
            strstr(stack->symbols[i], pattern->second) &&
            fg_starts_with(fg_object_name(&stack->frames[i].object), pattern->library))
            return true;
    }
    return false;
}

/* A thread that runs is sampled with a signal, so that is done only if it may spin in CUDA. */
static const struct fg_native_stack *stack_of(pid_t thread)
{
    struct fg_task task;
    if (!fg_task_read(0, thread, &task) || (task.state == 'R' && !fg_gpu_calls.has_groups))
        return NULL;
    const struct fg_thread_snapshot *snapshot = fg_thread_snapshot_take(0, thread, true);
    return snapshot ? &snapshot->native : NULL;
}

static bool find_in(const struct fg_native_stack *stack, unsigned scopes, struct fg_call *call)
{
    scopes &= fg_gpu_calls.has_groups ? ~0u : ~(1u << WITH_NCCL);
    for (size_t i = 0; stack && i < FG_COUNT(patterns); i++) {
        if (scopes & 1u << patterns[i].scope && fits(&patterns[i], stack)) {
            *call = (struct fg_call){patterns[i].name, .kind = patterns[i].kind, .peer = -1};
            return patterns[i].name[0];
        }
    }
    return false;
}

static bool is_in_jax(const struct fg_native_stack *stack)
{
    return stack && (fits(&(struct pattern){.library = "libjax"}, stack) ||
                     fits(&(struct pattern){.library = "xla_ext"}, stack));
}

/* jaxlib exports none of these names. */
static pid_t find_in_jax(pid_t caller, struct fg_call *call)
{
    pid_t threads[MAX_THREADS];
    const size_t count = fg_threads_list(0, threads, MAX_THREADS);
    fg_reads_large_symtabs = true;
    pid_t found = find_in(stack_of(caller), ~0u, call) ? caller : 0;
    for (size_t i = 0; i < count && !found; i++) {
        if (threads[i] != fg_tid() && find_in(stack_of(threads[i]), 1u << FOR_JAX, call))
            found = threads[i];
    }
    fg_reads_large_symtabs = false;
    return found;
}

pid_t fg_native_wait_find(pid_t caller, struct fg_call *call)
{
    const struct fg_native_stack *stack = stack_of(caller);
    if (find_in(stack, ~0u, call))
        return caller;
    if (is_in_jax(stack))
        return find_in_jax(caller, call);
    /* torch runs a backward pass on the GPU in a thread of its own. */
    const bool is_in_backward =
        stack && fits(&(struct pattern){.first = "_ZN5torch8autograd", .second = "Engine"}, stack);
    for (size_t i = 0; is_in_backward && i < FG_MAX_CALL_SLOTS && fg_call_slots[i].thread; i++) {
        const pid_t thread = fg_call_slots[i].thread;
        if (thread != caller && find_in(stack_of(thread), 1u << ANY_THREAD | 1u << WITH_NCCL, call))
            return thread;
    }
    return 0;
}
