#include "loader/objects.h"

#include <link.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "base/procfs.h"
#include "loader/target_process.h"

#define MAX_SEGMENTS 24

static uintptr_t first_object(void)
{
    const struct fg_target *other = fg_other_process();
    return other ? other->first_object : (uintptr_t)_r_debug.r_map;
}

bool fg_object_next(struct fg_object *object, bool stable)
{
    const uintptr_t node = object->name ? object->next : first_object();
    return node && fg_load(object, node, sizeof *object, stable) && object->name;
}

bool fg_object_is_shim(const struct fg_object *object)
{
    const struct fg_target *other = fg_other_process();
    return object->dynamic == (other ? other->shim.dynamic : (uintptr_t)_DYNAMIC);
}

bool fg_object_is_program(const struct fg_object *object)
{
    const struct fg_target *other = fg_other_process();
    return object->dynamic == (other ? other->program_dynamic : (uintptr_t)_r_debug.r_map->l_ld);
}

void fg_object_path(const struct fg_object *object, char *path, size_t size)
{
    const struct fg_target *other = fg_other_process();
    if (fg_object_is_program(object))
        fg_read_link(fg_proc_path(other ? other->pid : 0, 0, "exe").text, path, size);
    else
        fg_peek_string(path, object->name, size);
}

void fg_object_directory(const struct fg_object *object, char *path, size_t size)
{
    fg_object_path(object, path, size);
    path[fg_basename(path) - path] = '\0';
}

const char *fg_object_name(const struct fg_object *object)
{
    static char path[FG_PATH_SIZE];
    fg_object_path(object, path, sizeof path);
    return fg_basename(path);
}

static size_t read_segments(const struct fg_object *object, Elf64_Phdr *segments)
{
    uintptr_t table;
    size_t count;
    const struct fg_target *other = fg_other_process();
    if (fg_object_is_program(object) && (!other || other->segments)) {
        table = other ? other->segments : getauxval(AT_PHDR);
        count = other ? other->segment_count : getauxval(AT_PHNUM);
    } else {
        Elf64_Ehdr header;
        if (!fg_peek(&header, object->base, sizeof header) ||
            memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
            return 0;
        table = object->base + header.e_phoff;
        count = header.e_phnum;
    }
    if (count > MAX_SEGMENTS)
        count = MAX_SEGMENTS;
    return fg_peek(segments, table, count * sizeof *segments) ? count : 0;
}

bool fg_object_extent(const struct fg_object *object, struct fg_extent *extent)
{
    Elf64_Phdr segments[MAX_SEGMENTS];
    const size_t count = read_segments(object, segments);

    *extent = (struct fg_extent){.object = *object, .start = UINTPTR_MAX};
    for (size_t i = 0; i < count; i++) {
        const uintptr_t start = object->base + segments[i].p_vaddr;
        const uintptr_t end = start + segments[i].p_memsz;
        if (segments[i].p_type == PT_GNU_EH_FRAME) {
            extent->unwind_index = start;
        } else if (segments[i].p_type == PT_GNU_RELRO) {
            extent->relro_start = start;
            extent->relro_end = end;
        } else if (segments[i].p_type == PT_LOAD) {
            extent->start = start < extent->start ? start : extent->start;
            extent->end = end > extent->end ? end : extent->end;
            if (segments[i].p_flags & PF_W) {
                extent->data_start = start;
                extent->data_end = end;
            }
        }
    }
    return extent->end != 0;
}

/* The PROT_* flags that the loader left on an address of the object, or -1. */
static int protection_of(const struct fg_object *object, uintptr_t address)
{
    Elf64_Phdr segments[MAX_SEGMENTS];
    const size_t count = read_segments(object, segments);
    const uintptr_t page_mask = ~(getauxval(AT_PAGESZ) - 1);

    int protection = -1;
    for (size_t i = 0; i < count; i++) {
        const uintptr_t start = object->base + segments[i].p_vaddr;
        const uintptr_t end = start + segments[i].p_memsz;
        const unsigned flags = segments[i].p_flags;
        /* The loader rounds both ends of RELRO down. */
        if (segments[i].p_type == PT_GNU_RELRO && address >= (start & page_mask) &&
            address < (end & page_mask))
            return PROT_READ;
        if (segments[i].p_type == PT_LOAD && address >= start && address < end)
            protection =
                PROT_READ | (flags & PF_W ? PROT_WRITE : 0) | (flags & PF_X ? PROT_EXEC : 0);
    }
    return protection;
}

bool fg_object_overwrite(const struct fg_object *object, uintptr_t address, uintptr_t value)
{
    const int protection = protection_of(object, address);
    const uintptr_t page_size = getauxval(AT_PAGESZ), page = address & ~(page_size - 1);
    const bool is_read_only = !(protection & PROT_WRITE);
    /* The page keeps its other permissions: other threads may be running code in it. */
    if (protection < 0 ||
        (is_read_only && syscall(SYS_mprotect, page, page_size, protection | PROT_WRITE) != 0))
        return false;
    __atomic_store_n((uintptr_t *)address, value, __ATOMIC_RELEASE);
    if (is_read_only)
        syscall(SYS_mprotect, page, page_size, protection);
    return true;
}

struct cache {
    bool is_current;
    size_t count;
    struct fg_extent extents[24];
};

/* A target has its own cache: its objects may be another process's, or be unloading right now. */
static struct cache own_cache, target_cache;

void fg_objects_changed(void)
{
    if (__atomic_load_n(&own_cache.is_current, __ATOMIC_RELAXED))
        __atomic_store_n(&own_cache.is_current, false, __ATOMIC_RELEASE);
}

void fg_objects_forget_target(void)
{
    target_cache.is_current = false;
}

bool fg_object_at(uintptr_t address, struct fg_extent *extent)
{
    struct cache *cache = fg_target() ? &target_cache : &own_cache;
    if (!__atomic_exchange_n(&cache->is_current, true, __ATOMIC_ACQUIRE))
        cache->count = 0;
    for (size_t i = 0; i < cache->count; i++) {
        if (fg_extent_contains(&cache->extents[i], address)) {
            *extent = cache->extents[i];
            return true;
        }
    }

    struct fg_object nearest = {0};
    for (struct fg_object object = {0}; fg_object_next(&object, false);) {
        if (object.base <= address && (!nearest.name || object.base > nearest.base))
            nearest = object;
    }
    if (!nearest.name || !fg_object_extent(&nearest, extent) ||
        !fg_extent_contains(extent, address))
        return false;
    if (cache->count < FG_COUNT(cache->extents))
        cache->extents[cache->count++] = *extent;
    return true;
}
