#include "verdict/fabric.h"

#include <fcntl.h>
#include <string.h>

#include "base/procfs.h"
#include "base/settings.h"
#include "loader/dynamic.h"
#include "output/records.h"
#include "stacks/blame.h"

#define MAX_COPIES 16

static const char library_names[][12] = {
    [FG_LIBFABRIC] = "libfabric",
    [FG_LIBIBVERBS] = "libibverbs",
    [FG_LIBCXI] = "libcxi",
};

static struct fg_fabric_copy copies[MAX_COPIES];
static struct fg_origin load_origins[FG_LIBRARY_COUNT], arm_origin;
static char path_scratch[FG_PATH_SIZE];

enum fg_library fg_library_named(const char *file_name)
{
    for (int library = 0; library < FG_LIBRARY_COUNT; library++) {
        /* auditwheel renames a bundled copy to libfabric-1a2b3c4d.so.1. */
        const size_t length = strlen(library_names[library]);
        if (fg_starts_with(file_name, library_names[library]) &&
            (file_name[length] == '.' || file_name[length] == '-'))
            return library;
    }
    return FG_OTHER_LIBRARY;
}

bool fg_is_libfabric_code(const struct fg_object *object)
{
    const char *name = fg_object_name(object);
    return fg_library_named(name) == FG_LIBFABRIC || fg_ends_with(name, "-fi.so") ||
           fg_object_lookup(object, "fi_getinfo", false) ||
           (fg_object_needs(object, "libefa") && !strstr(name, "uct"));
}

/* The name that the loader used is a symbolic link, and the release is in its target's. */
static const char *real_path(const struct fg_object *object)
{
    fg_object_path(object, path_scratch, sizeof path_scratch);
    const int fd = fg_open(path_scratch, O_PATH);
    if (fd >= 0) {
        if (!fg_descriptor_path(fd, path_scratch, sizeof path_scratch))
            fg_object_path(object, path_scratch, sizeof path_scratch);
        fg_close(fd);
    }
    return path_scratch;
}

/* From 1.10.1, libfabric.so.1.A.R is release 1.(A-3).R, and 2.(A-26).R from A = 26. */
static int libfabric_release_from_name(const char *name)
{
    const char *at = strstr(name, ".so.1.");
    if (!at || fg_library_named(name) != FG_LIBFABRIC)
        return 0;
    const int64_t age = fg_parse_number(at + strlen(".so.1."), &at);
    const int64_t patch = *at == '.' ? fg_parse_number(at + 1, NULL) : -1;
    if (age < 13 || age > 999 || patch < 0 || patch > 999)
        return 0;
    return (int)(age < 26 ? FG_RELEASE(1, age - 3, patch) : FG_RELEASE(2, age - 26, patch));
}

const struct fg_fabric_copy *fg_fabric_next(enum fg_library library,
                                            const struct fg_fabric_copy *previous)
{
    const struct fg_fabric_copy *copy = previous ? previous + 1 : copies;
    for (; copy < copies + MAX_COPIES; copy++) {
        if (copy->extent.end && copy->library == library)
            return copy;
    }
    return NULL;
}

static const struct fg_object *loaded_copy(enum fg_library library)
{
    const struct fg_fabric_copy *copy = fg_fabric_next(library, NULL);
    return copy ? &copy->extent.object : NULL;
}

struct fg_release fg_libfabric_release(const struct fg_object *object, bool may_call)
{
    if (fg_ends_with(fg_object_name(object), "-fi.so") && loaded_copy(FG_LIBFABRIC))
        object = loaded_copy(FG_LIBFABRIC);

    const int from_name = libfabric_release_from_name(fg_basename(real_path(object)));
    uint32_t (*fi_version)(void) =
        may_call ? (void *)fg_object_lookup(object, "fi_version", false) : NULL;
    if (!fi_version)
        return (struct fg_release){from_name, false};
    const uint32_t packed = fi_version();
    const int from_call = (int)FG_RELEASE((packed >> 16) % 1000, (packed & 0xffff) % 1000, 0);
    const bool agree = from_name / 1000 == from_call / 1000;
    return (struct fg_release){agree ? from_name : from_call, !agree};
}

/* Intel MPI's file is just libfabric.so.1, so the library must be asked. That is safe: it cannot
 * finish unloading while we hold the lock. */
static struct fg_release release_of_copy(const struct fg_object *copy, bool may_call)
{
    const struct fg_release named = fg_libfabric_release(copy, false);
    return named.number || !may_call ? named : fg_libfabric_release(copy, true);
}

struct fg_release fg_loaded_libfabric_release(void)
{
    const struct fg_object *copy = loaded_copy(FG_LIBFABRIC);
    return copy ? release_of_copy(copy, true) : (struct fg_release){0};
}

/* libibverbs.so.1.14.44.0 is from rdma-core 44.0. */
static const char *rdma_core_version(const struct fg_object *libibverbs)
{
    const char *abi = strstr(fg_basename(real_path(libibverbs)), ".so.1.");
    const char *dot = abi ? strchr(abi + strlen(".so.1."), '.') : NULL;
    return dot && strchr(dot + 1, '.') ? dot + 1 : "";
}

int fg_loaded_rdma_core_release(void)
{
    const struct fg_object *copy = loaded_copy(FG_LIBIBVERBS);
    const int64_t release = copy ? fg_parse_number(rdma_core_version(copy), NULL) : 0;
    return release > 0 && release < 1000 ? (int)release : 0;
}

void fg_release_describe(struct fg_release release, struct fg_text *text)
{
    if (release.number)
        fg_text_format(text, release.lacks_patch ? "%d.%d" : "%d.%d.%d", release.number / 1000000,
                       release.number / 1000 % 1000, release.number % 1000);
}

static void write_library(enum fg_library library, const struct fg_object *object, bool may_call,
                          struct fg_text *json)
{
    char version[24];
    struct fg_text text = FG_TEXT(version);
    if (library == FG_LIBFABRIC)
        fg_release_describe(release_of_copy(object, may_call), &text);
    else
        fg_text_add(&text, rdma_core_version(object));
    fg_json_string(json, "name", library_names[library]);
    fg_json_string(json, "version", version);
    fg_json_string(json, "path", real_path(object));
}

static const char *communication_library_named(const char *name)
{
    static const struct {
        char prefix[16], title[12];
    } known[] = {
        {"libopen-pal", "Open MPI"}, {"libmpi.so.40", "Open MPI"},
        {"mca_", "Open MPI"},        {"libmpi.so.12", "MPICH"},
        {"libmpich", "MPICH"},       {"libnccl", "NCCL"},
        {"libucs", "UCX"},           {"libuct", "UCX"},
    };
    for (size_t i = 0; i < FG_COUNT(known); i++) {
        if (fg_starts_with(name, known[i].prefix))
            return known[i].title;
    }
    return NULL;
}

static void locate(struct fg_origin *origin, bool predates_install)
{
    struct fg_blame *blame = fg_blame_now();
    const struct fg_native_stack *stack = fg_blame_native_stack(blame);

    origin->is_known = true;
    origin->predates_install = predates_install;
    origin->by = NULL;
    for (size_t i = 0; i < stack->depth && !origin->by; i++)
        origin->by = communication_library_named(fg_object_name(&stack->frames[i].object));
    fg_frame_copy(&origin->where, &blame->where);
}

static void write_origin(const struct fg_origin *origin, struct fg_text *json)
{
    fg_json_string(json, "by", origin->by);
    fg_json_bool(json, "before_install", origin->predates_install);
    fg_frame_write(&origin->where, "where", json);
}

static void record(const char *event, enum fg_library library, const struct fg_object *object,
                   const struct fg_origin *origin)
{
    /* Open MPI loads and unloads libfabric a few times. A job that loops must not fill the disk. */
    static int records_left = 64;
    if (!fg_settings.is_enabled || records_left == 0)
        return;
    records_left--;

    struct fg_text *json = fg_record_begin("fabric");
    fg_json_string(json, "event", event);
    write_library(library, object, false, json); /* Its constructors may not have run. */
    write_origin(origin, json);
    fg_record_commit(json);
}

struct fg_fabric_copy *fg_fabric_note_loaded(const struct fg_object *object, const char *path,
                                             bool predates_install)
{
    const enum fg_library library = fg_library_named(fg_basename(path));
    if (library == FG_OTHER_LIBRARY || fg_fabric_contains(object->dynamic))
        return NULL;
    struct fg_fabric_copy *copy = copies + MAX_COPIES - 1;
    while (copy->extent.end && copy > copies)
        copy--;
    if (copy->extent.end)
        return NULL;
    *copy = (struct fg_fabric_copy){.library = library};
    fg_object_extent(object, &copy->extent);
    if (library != FG_LIBCXI) {
        locate(&load_origins[library], predates_install);
        record("loaded", library, object, &load_origins[library]);
    }
    return copy;
}

static struct fg_fabric_copy *copy_holding(uintptr_t address)
{
    for (struct fg_fabric_copy *copy = copies; copy < copies + MAX_COPIES; copy++) {
        if (fg_extent_contains(&copy->extent, address))
            return copy;
    }
    return NULL;
}

bool fg_fabric_contains(uintptr_t address)
{
    return copy_holding(address) != NULL;
}

void fg_fabric_note_unloaded(uintptr_t address_inside)
{
    struct fg_fabric_copy *copy = copy_holding(address_inside);
    if (copy)
        copy->extent.end = 0;
}

void fg_fabric_note_armed(const struct fg_object *owner)
{
    locate(&arm_origin, false);
    record("armed", FG_LIBFABRIC, owner, &arm_origin);
}

bool fg_fabric_is_loaded(enum fg_library library)
{
    return loaded_copy(library) != NULL;
}

const struct fg_origin *fg_fabric_load_origin(enum fg_library library)
{
    return &load_origins[library];
}

const struct fg_origin *fg_fabric_arm_origin(void)
{
    return &arm_origin;
}

bool fg_fabric_uses_open_mpi(void)
{
    for (struct fg_object object = {0}; fg_object_next(&object, false);) {
        const char *title = communication_library_named(fg_object_name(&object));
        if (title && strcmp(title, "Open MPI") == 0)
            return true;
    }
    return false;
}

void fg_fabric_write_libraries(struct fg_text *json)
{
    fg_json_open(json, "libraries", '[');
    for (const struct fg_fabric_copy *copy = copies; copy < copies + MAX_COPIES; copy++) {
        if (!copy->extent.end || copy->library == FG_LIBCXI)
            continue;
        fg_json_open(json, NULL, '{');
        write_library(copy->library, &copy->extent.object, true, json);
        write_origin(&load_origins[copy->library], json);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}
