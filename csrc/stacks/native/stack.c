#include "stacks/native/stack.h"

#include <pthread.h>
#include <string.h>
#include <unwind.h>

#include "loader/symbols.h"
#include "stacks/native/eh_frame.h"

/* backtrace(3) would dlopen libgcc_s and take loader locks. So the shim links its own copy of
 * libgcc's unwinder, and the linker's --wrap makes that copy call the three functions below. */

struct unwind_bases {
    void *text, *data, *function;
};

struct __attribute__((packed)) fde {
    uint32_t size, cie_offset;
    int32_t function;
    uint32_t function_size;
};

/* Plain reads are safe here: an object with a frame on this thread's stack stays loaded. */
const void *__wrap__Unwind_Find_FDE(void *code, struct unwind_bases *bases)
{
    const uintptr_t address = (uintptr_t)code;
    uintptr_t function;
    const uintptr_t found = fg_find_fde(address, true, &function);
    if (!found)
        return NULL;
    const struct fde *fde = (const struct fde *)found;
    const uintptr_t fde_start = found + offsetof(struct fde, function) + fde->function;
    if (fde_start != function || address - function >= fde->function_size)
        return NULL;
    *bases = (struct unwind_bases){.function = (void *)function};
    return fde;
}

/* The shim's lock makes this thread-safe. The real pthread_once would require glibc 2.34. */
int __wrap_pthread_once(pthread_once_t *is_done, void (*initialise)(void))
{
    if (!*is_done) {
        initialise();
        *is_done = 1;
    }
    return 0;
}

/* The unwinder only checks that this symbol exists. */
void __wrap___pthread_key_create(void)
{
}

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *context, void *argument)
{
    struct fg_native_stack *stack = argument;
    int is_exact;
    const uintptr_t next_instruction = _Unwind_GetIPInfo(context, &is_exact);
    const uintptr_t address = is_exact ? next_instruction : next_instruction - 1;
    stack->is_in_signal_handler |= is_exact;

    /* Stop at JIT code: libgcc would try to decode it, and might read unmapped memory. */
    struct fg_extent extent;
    if (!next_instruction || !fg_object_at(address, &extent))
        return _URC_END_OF_STACK;
    if (!fg_object_is_shim(&extent.object))
        stack->frames[stack->depth++] = (struct fg_native_frame){address, extent.object};
    return stack->depth < FG_MAX_NATIVE_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

void fg_native_capture(struct fg_native_stack *stack)
{
    stack->depth = stack->is_in_signal_handler = 0;
    _Unwind_Backtrace(add_frame, stack);
}

void fg_native_resolve(const uintptr_t *addresses, size_t count, struct fg_native_stack *stack)
{
    struct fg_extent extent;
    for (stack->depth = 0; stack->depth < count && fg_object_at(addresses[stack->depth], &extent);
         stack->depth++)
        stack->frames[stack->depth] =
            (struct fg_native_frame){addresses[stack->depth], extent.object};
}

void fg_native_name(struct fg_native_stack *stack)
{
    static struct fg_symbol_query queries[FG_MAX_NATIVE_FRAMES];
    bool is_queried[FG_MAX_NATIVE_FRAMES] = {0};

    /* One pass over each object's symbols serves all of its frames. */
    for (size_t first = 0; first < stack->depth; first++) {
        const struct fg_object *object = &stack->frames[first].object;
        size_t count = 0;
        for (size_t i = first; i < stack->depth; i++) {
            if (is_queried[i] || stack->frames[i].object.dynamic != object->dynamic)
                continue;
            is_queried[i] = true;
            queries[count++] = (struct fg_symbol_query){
                .offset = stack->frames[i].address - object->base, .name = stack->symbols[i]};
        }
        if (count)
            fg_symbols_name(object, queries, count);
    }
}

bool fg_is_language_library(const struct fg_object *object)
{
    static const char prefixes[][16] = {"libc.so",    "libc-",          "ld-",       "libdl",
                                        "libpthread", "libutil",        "libstdc++", "libc++",
                                        "libabsl",    "libboost_thread"};
    const char *name = fg_object_name(object);
    for (size_t i = 0; i < FG_COUNT(prefixes); i++) {
        if (fg_starts_with(name, prefixes[i]))
            return true;
    }
    return false;
}

int fg_native_first_own_frame(const struct fg_native_stack *stack)
{
    for (size_t i = 0; i < stack->depth; i++) {
        if (!fg_is_language_library(&stack->frames[i].object))
            return (int)i;
    }
    return -1;
}

void fg_native_write(const struct fg_native_stack *stack, struct fg_text *json)
{
    static char path[FG_PATH_SIZE];

    fg_json_open(json, "native_stack", '[');
    for (size_t i = 0; i < stack->depth && fg_text_room(json) > json->size / 4; i++) {
        const struct fg_native_frame *frame = &stack->frames[i];
        if (i == 0 || frame->object.dynamic != frame[-1].object.dynamic)
            fg_object_path(&frame->object, path, sizeof path);
        fg_json_open(json, NULL, '{');
        fg_json_string(json, "library", path);
        fg_json_string(json, "symbol", stack->symbols[i]);
        fg_json_number(json, "offset", (int64_t)(frame->address - frame->object.base));
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}
