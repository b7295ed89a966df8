#include "verdict/dontfork_caller.h"

#include <string.h>
#include <unwind.h>

#include "loader/symbols.h"
#include "stacks/native/stack.h"
#include "verdict/fabric.h"

/* Several, because NCCL calls verbs through wrapper functions without "nccl" in their names. */
#define NAMED_FRAMES 3

#define NO_CALLER 0 /* a frame of the shim or of rdma-core */

/* A cache: each memory registration gets here, and finding a library takes system calls. */
static struct {
    uintptr_t address;
    unsigned caller;
} known[64];
static size_t known_count;

/* A provider such as libmlx5 marks the queues that it allocates for its caller. */
static bool is_rdma_core(const char *name)
{
    static const char providers[][12] = {"libmlx4.", "libmlx5", "libefa.",
                                         "libmana.", "libhns.", "libionic."};
    bool is_provider = strstr(name, "-rdmav");
    for (size_t i = 0; i < FG_COUNT(providers); i++)
        is_provider |= fg_starts_with(name, providers[i]);
    return is_provider || fg_library_named(name) == FG_LIBIBVERBS;
}

/* Includes NCCL's network plugins and AMD's port. Some builds of PyTorch link NCCL statically. */
static bool is_nccl(const char *name)
{
    return fg_starts_with(name, "libnccl") || fg_starts_with(name, "librccl") ||
           fg_starts_with(name, "libtorch_cuda");
}

/* For other libraries that link NCCL statically, such as Horovod. */
static bool has_nccl_functions(const struct fg_object *object)
{
    static struct fg_native_stack stack;
    struct fg_symbol_query queries[NAMED_FRAMES];
    size_t count = 0;
    fg_native_capture(&stack);
    for (size_t i = 0; i < stack.depth && count < NAMED_FRAMES; i++) {
        if (stack.frames[i].object.dynamic == object->dynamic)
            queries[count++] = (struct fg_symbol_query){
                .offset = stack.frames[i].address - object->base, .name = stack.symbols[i]};
    }
    fg_symbols_name(object, queries, count);
    for (size_t i = 0; i < count; i++) {
        if (strstr(queries[i].name, "ncclIb"))
            return true;
    }
    return false;
}

static unsigned identify(uintptr_t address)
{
    struct fg_extent extent;
    const struct fg_object *object = &extent.object;
    if (!fg_object_at(address, &extent))
        return FG_CALLER_OTHER;
    if (fg_object_is_shim(object) || is_rdma_core(fg_object_name(object)))
        return NO_CALLER;
    if (is_nccl(fg_object_name(object)))
        return FG_CALLER_NCCL;
    if (fg_is_libfabric_code(object) &&
        fg_libfabric_release(object, true).number >= FG_RELEASE(1, 13, 0))
        return FG_CALLER_LIBFABRIC;
    return has_nccl_functions(object) ? FG_CALLER_NCCL : FG_CALLER_OTHER;
}

static unsigned caller_at(uintptr_t address)
{
    for (size_t i = 0; i < known_count && i < FG_COUNT(known); i++) {
        if (known[i].address == address)
            return known[i].caller;
    }
    const size_t turn = known_count++ % FG_COUNT(known);
    known[turn].address = address;
    return known[turn].caller = identify(address);
}

static _Unwind_Reason_Code stop_at_caller(struct _Unwind_Context *context, void *found)
{
    unsigned *caller = found;
    *caller = caller_at(_Unwind_GetIP(context) - 1);
    return *caller == NO_CALLER ? _URC_NO_REASON : _URC_END_OF_STACK;
}

enum fg_dontfork_caller fg_dontfork_caller_now(void)
{
    unsigned caller = NO_CALLER;
    _Unwind_Backtrace(stop_at_caller, &caller);
    return caller == NO_CALLER ? FG_CALLER_OTHER : caller;
}

void fg_dontfork_callers_forget(void)
{
    if (known_count)
        known_count = 0;
}

bool fg_nccl_is_loaded(void)
{
    for (struct fg_object object = {0}; fg_object_next(&object, false);) {
        if (is_nccl(fg_object_name(&object)))
            return true;
    }
    return false;
}
