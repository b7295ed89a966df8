#include "adapters/mpi/handles.h"

#include <string.h>

#include "loader/dynamic.h"

struct fg_mpi fg_mpi;

/* The sizes are those of 64-bit Linux, and of Fortran's usual INTEGER and REAL. */
static const struct {
    char name[8], open_mpi_symbol[28];
    uint32_t mpich_handle;
} types[] = {
    {"float64", "ompi_mpi_double", 0x4c00080b},  {"int32", "ompi_mpi_int", 0x4c000405},
    {"float32", "ompi_mpi_float", 0x4c00040a},   {"int64", "ompi_mpi_long", 0x4c000807},
    {"float64", "ompi_mpi_dblprec", 0x4c00081f}, {"int32", "ompi_mpi_integer", 0x4c00041b},
    {"float32", "ompi_mpi_real", 0x4c00041c},    {"int64", "ompi_mpi_long_long_int", 0x4c000809},
    {"int32", "ompi_mpi_int32_t", 0x4c000439},   {"int64", "ompi_mpi_int64_t", 0x4c00083a},
    {"int32", "ompi_mpi_integer4", 0x4c000430},  {"int64", "ompi_mpi_integer8", 0x4c000831},
    {"float32", "ompi_mpi_real4", 0x4c000427},   {"float64", "ompi_mpi_real8", 0x4c000829},
    {"uint32", "ompi_mpi_unsigned", 0x4c000406}, {"uint64", "ompi_mpi_unsigned_long", 0x4c000808},
};
static uintptr_t type_handles[FG_COUNT(types)];

bool fg_mpi_find_library(struct fg_object *library)
{
    for (*library = (struct fg_object){0}; fg_object_next(library, false);) {
        if (fg_object_lookup(library, "PMPI_Comm_size", false))
            return true;
    }
    return false;
}

static bool has_standard_abi(const struct fg_object *library)
{
    char path[512];
    fg_object_path(library, path, sizeof path);
    return strstr(fg_basename(path), "abi");
}

bool fg_mpi_has_standard_abi(void)
{
    struct fg_object library;
    return fg_mpi_find_library(&library) && has_standard_abi(&library);
}

bool fg_mpi_handles_learn(const struct fg_object *library)
{
    struct fg_mpi found = {0};
    if (has_standard_abi(library)) {
        /* Builds from before MPI 5 followed a draft, whose handles may differ. */
        if (fg_object_lookup(library, "PMPI_Abi_get_version", false))
            found = (struct fg_mpi){.world = 0x101, 0x100, UINTPTR_MAX, -3, 0x180};
    } else if (fg_object_lookup(library, "ompi_mpi_comm_world", false)) {
        /* Search all objects: with a copy relocation, the program's copy is the one in use. */
        found = (struct fg_mpi){.world = fg_lookup("ompi_mpi_comm_world", false),
                                fg_lookup("ompi_mpi_comm_null", false),
                                UINTPTR_MAX,
                                -2,
                                fg_lookup("ompi_request_null", false)};
        for (size_t i = 0; i < FG_COUNT(types); i++)
            type_handles[i] = fg_lookup(types[i].open_mpi_symbol, false);
    } else if (fg_object_lookup(library, "MPIR_Dup_fn", false)) {
        found = (struct fg_mpi){.world = 0x44000000, 0x04000000, UINT32_MAX, -1, 0x2c000000};
        for (size_t i = 0; i < FG_COUNT(types); i++)
            type_handles[i] = types[i].mpich_handle;
    }
    fg_object_extent(library, &found.library);
    fg_mpi = found;
    return found.world;
}

uintptr_t fg_mpi_handle(uintptr_t argument, enum fg_mpi_handle kind)
{
    /* A file's handle is a pointer in every MPI. */
    const uintptr_t handle =
        kind == FG_MPI_FILE && fg_mpi.world ? argument : argument & fg_mpi.mask;
    return handle == fg_mpi.null ? 0 : handle;
}

uintptr_t fg_mpi_request_at(uintptr_t array, size_t index)
{
    if (!fg_mpi.world || !array)
        return 0;
    return fg_mpi.mask == UINT32_MAX ? ((uint32_t *)array)[index] : ((uintptr_t *)array)[index];
}

uintptr_t fg_mpi_handle_at(uintptr_t address, enum fg_mpi_handle kind)
{
    const bool is_file = kind == FG_MPI_FILE && address;
    return fg_mpi_handle(is_file ? *(uintptr_t *)address : fg_mpi_request_at(address, 0), kind);
}

const char *fg_mpi_type_name(uintptr_t type)
{
    type &= fg_mpi.mask;
    for (size_t i = 0; type && i < FG_COUNT(types); i++) {
        if (type_handles[i] == type)
            return types[i].name;
    }
    return NULL;
}
