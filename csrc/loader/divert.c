#include "loader/divert.h"

#include <string.h>

#include "loader/dynamic.h"

struct work {
    struct fg_extent library;
    struct fg_diversion *rows, *row;
    size_t count;
    bool has_diverted;
};

bool fg_diversion_is_in_use(const struct fg_diversion *row)
{
    uintptr_t value;
    return row->entry && fg_peek(&value, row->entry, sizeof value) && value == row->value;
}

static void redirect(uintptr_t entry, const Elf64_Sym *symbol, bool is_default, void *context)
{
    struct work *work = context;
    struct fg_diversion *row = work->row;
    const struct fg_object *object = &work->library.object;
    const uintptr_t real = object->base + symbol->st_value;
    if (!is_default || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC ||
        !fg_extent_contains(&work->library, real))
        return;
    row->real = (void *)real;
    row->entry = entry + offsetof(Elf64_Sym, st_value);
    row->value = (uintptr_t)row->wrapper - object->base;
    work->has_diverted |= fg_object_overwrite(object, row->entry, row->value);
}

/* The name must match too: MPI_* and PMPI_* have the same addresses, and different wrappers. */
static void rebind(const struct fg_object *caller, uintptr_t slot, const char *name, void *context)
{
    const struct work *work = context;
    const uintptr_t target = *(const uintptr_t *)slot;
    for (size_t i = 0; fg_extent_contains(&work->library, target) && i < work->count; i++) {
        if ((uintptr_t)work->rows[i].real == target && strcmp(name, work->rows[i].name) == 0)
            fg_object_overwrite(caller, slot, (uintptr_t)work->rows[i].wrapper);
    }
}

void fg_divert(const struct fg_object *object, const struct fg_object *before_callers,
               struct fg_diversion *rows, size_t count)
{
    struct work work = {.rows = rows, .count = count};
    struct fg_dynamic dynamic;
    if (!fg_dynamic_read(object, true, &dynamic) || !fg_object_extent(object, &work.library))
        return;
    for (work.row = rows; work.row < rows + count; work.row++) {
        if (work.row->name && !fg_diversion_is_in_use(work.row))
            fg_dynamic_each_definition(&dynamic, work.row->name, redirect, &work);
    }
    for (struct fg_object caller = *before_callers;
         work.has_diverted && fg_object_next(&caller, true);) {
        if (!fg_object_is_shim(&caller))
            fg_object_each_slot(&caller, rebind, &work);
    }
}
