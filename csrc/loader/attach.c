#include "loader/attach.h"

#include "loader/dynamic.h"
#include "loader/real.h"

/* A function has one definition for each of glibc's libraries and symbol versions. */
#define MAX_DEFINITIONS (FG_ATTACHED_COUNT * 4)

struct plan {
    uintptr_t wrappers[FG_ATTACHED_COUNT];
    struct {
        uintptr_t original, wrapper;
    } swaps[MAX_DEFINITIONS];
    size_t swap_count;

    /* The library and the function that are being patched. */
    const struct fg_object *object;
    uintptr_t wrapper;

    bool has_failed;
};

/* Patches libc's symbol table, so that new libraries, lazy binding and dlsym find the wrapper. */
static void redirect_definition(uintptr_t entry, const Elf64_Sym *symbol, bool is_default,
                                void *context)
{
    (void)is_default;
    struct plan *plan = context;
    const uintptr_t base = plan->object->base;
    if (plan->swap_count < MAX_DEFINITIONS) {
        plan->swaps[plan->swap_count].original = base + symbol->st_value;
        plan->swaps[plan->swap_count++].wrapper = plan->wrapper;
    }
    plan->has_failed |= !fg_object_overwrite(plan->object, entry + offsetof(Elf64_Sym, st_value),
                                             plan->wrapper - base);
}

static void redirect_libc(struct plan *plan, const struct fg_object *object)
{
    struct fg_dynamic dynamic;
    if (!fg_dynamic_read(object, true, &dynamic))
        return;
    plan->object = object;
    for (int function = 0; function < FG_ATTACHED_COUNT; function++) {
        plan->wrapper = plan->wrappers[function];
        fg_dynamic_each_definition(&dynamic, fg_wrapped_symbols[function], redirect_definition,
                                   plan);
    }
}

/* Patches a GOT slot that is bound to libc, but not one bound to another library's wrapper. */
static void rebind(const struct fg_object *object, uintptr_t slot, const char *name, void *context)
{
    (void)name;
    struct plan *plan = context;
    for (size_t i = 0; i < plan->swap_count; i++) {
        if (*(const uintptr_t *)slot == plan->swaps[i].original)
            plan->has_failed |= !fg_object_overwrite(object, slot, plan->swaps[i].wrapper);
    }
}

bool fg_attach(void)
{
    struct plan plan = {0};
    for (struct fg_object object = {0}; fg_object_next(&object, true);) {
        for (int function = 0; fg_object_is_shim(&object) && function < FG_ATTACHED_COUNT;
             function++)
            plan.wrappers[function] = fg_object_lookup(&object, fg_wrapped_symbols[function], true);
    }
    for (struct fg_object object = {0}; fg_object_next(&object, true);) {
        if (fg_is_part_of_libc((const char *)object.name))
            redirect_libc(&plan, &object);
    }
    for (struct fg_object object = {0}; fg_object_next(&object, true);) {
        if (!fg_object_is_shim(&object) && !fg_is_part_of_libc((const char *)object.name))
            fg_object_each_slot(&object, rebind, &plan);
    }
    return !plan.has_failed;
}
