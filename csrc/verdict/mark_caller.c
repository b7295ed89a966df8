#include "mark_caller.h"

#include <string.h>

#include "fabric.h"
#include "native_stack.h"
#include "symbols.h"

/* NCCL reaches verbs through wrappers that do not bear its name. */
#define NAMED_FRAMES 3

static struct {
    uintptr_t address;
    enum fg_mark_caller caller;
} known[32];
static size_t known_count;

/* A provider such as libmlx5 marks the queues that it allocates for its caller. */
static bool is_rdma_core(const char *name)
{
    static const char *const providers[] = {"libmlx4.", "libmlx5", "libefa.",
                                            "libmana.", "libhns.", "libionic."};
    bool is_provider = strstr(name, "-rdmav");
    for (size_t i = 0; i < FG_COUNT(providers); i++)
        is_provider |= fg_starts_with(name, providers[i]);
    return is_provider || fg_library_named(name) == FG_LIBIBVERBS;
}

/* With its network plugins, and AMD's port. Some builds of PyTorch have NCCL linked in. */
static bool is_nccl(const char *name)
{
    return fg_starts_with(name, "libnccl") || fg_starts_with(name, "librccl") ||
           fg_starts_with(name, "libtorch_cuda");
}

/* Horovod, for one, links NCCL statically. */
static bool has_nccl_functions(const struct fg_native_frame *frames, size_t depth)
{
    static char names[NAMED_FRAMES][FG_NAME_SIZE];
    struct fg_symbol_query queries[NAMED_FRAMES];
    const struct fg_object *object = &frames[0].object;
    size_t count = 0;
    for (; count < depth && count < NAMED_FRAMES && frames[count].object.base == object->base;
         count++) {
        queries[count] = (struct fg_symbol_query){.offset = frames[count].address - object->base,
                                                  .name = names[count]};
    }
    fg_symbols_name(object, queries, count);
    for (size_t i = 0; i < count; i++) {
        if (strstr(names[i], "ncclIb"))
            return true;
    }
    return false;
}

static enum fg_mark_caller identify(const struct fg_native_frame *frames, size_t depth)
{
    const struct fg_object *object = &frames[0].object;
    if (is_nccl(fg_object_name(object)))
        return FG_CALLER_NCCL;
    if (fg_is_libfabric_code(object) &&
        fg_libfabric_release(object, true).number >= FG_RELEASE(1, 13, 0))
        return FG_CALLER_LIBFABRIC;
    return has_nccl_functions(frames, depth) ? FG_CALLER_NCCL : FG_CALLER_OTHER;
}

enum fg_mark_caller fg_mark_caller_now(void)
{
    static struct fg_native_stack stack;
    fg_native_capture(&stack);
    const struct fg_native_frame *frame = stack.frames, *end = frame + stack.depth;
    while (frame < end && is_rdma_core(fg_object_name(&frame->object)))
        frame++;
    if (frame == end)
        return FG_CALLER_OTHER;

    for (size_t i = 0; i < known_count && i < FG_COUNT(known); i++) {
        if (known[i].address == frame->address)
            return known[i].caller;
    }
    const size_t turn = known_count++ % FG_COUNT(known);
    known[turn].address = frame->address;
    return known[turn].caller = identify(frame, (size_t)(end - frame));
}

void fg_mark_callers_forget(void)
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
