#include "marks.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "dynamic.h"

struct range {
    uintptr_t start, end;
};

/* The latest marks. One that was lifted stays: a child has such a page, so never faults on it. */
static struct range recent[512];
static size_t mark_count;

static int (*real_madvise)(void *start, size_t size, int advice);
static uintptr_t watched_slot;

static int watch_madvise(void *start, size_t size, int advice)
{
    const int result = real_madvise(start, size, advice);
    if (result == 0 && advice == MADV_DONTFORK) {
        const size_t turn = __atomic_fetch_add(&mark_count, 1, __ATOMIC_RELAXED);
        recent[turn % FG_COUNT(recent)] = (struct range){(uintptr_t)start, (uintptr_t)start + size};
    }
    return result;
}

void fg_marks_watch(const struct fg_object *libibverbs)
{
    const uintptr_t slot = fg_object_import_slot(libibverbs, "madvise");
    if (!real_madvise)
        real_madvise = (void *)fg_lookup("madvise", true);
    const bool is_watched =
        slot && real_madvise && fg_object_overwrite(libibverbs, slot, (uintptr_t)watch_madvise);
    watched_slot = is_watched ? slot : 0;
}

struct search {
    uintptr_t address; /* 0 for any */
    struct range mapping;
    bool is_memory, is_found;
};

/* Drivers mark their own mappings too, and no child has a use for those. */
static bool is_ordinary_memory(const char *heading)
{
    const char *device = strstr(heading, " /dev/");
    return !device || fg_starts_with(device, " /dev/zero") ||
           fg_starts_with(device, " /dev/shm/") || fg_starts_with(device, " /dev/hugepages");
}

static void consider_line(const char *line, struct search *search)
{
    const char *rest;
    const uintptr_t start = fg_parse_hex(line, &rest);
    if (rest != line && *rest == '-') {
        search->mapping = (struct range){start, fg_parse_hex(rest + 1, NULL)};
        search->is_memory = is_ordinary_memory(line);
    } else if (fg_starts_with(line, "VmFlags:") && strstr(line, " dc") && !strstr(line, " io")) {
        const bool holds =
            search->address >= search->mapping.start && search->address < search->mapping.end;
        search->is_found |= search->is_memory && (holds || !search->address);
    }
}

static enum fg_answer search_smaps(const char *path, uintptr_t address)
{
    static char part[8192];
    const int fd = fg_open(path, O_RDONLY);
    if (fd < 0)
        return FG_CANNOT_TELL;

    struct search search = {.address = address};
    char line[192];
    struct fg_text text = FG_TEXT(line);
    ssize_t length = 0;
    for (uint64_t done = 0;
         !search.is_found && (length = fg_read_at(fd, part, sizeof part, done)) > 0;
         done += (size_t)length) {
        for (const char *at = part, *end = part + length; at < end;) {
            const char *newline = memchr(at, '\n', (size_t)(end - at));
            fg_text_add_bytes(&text, at, (size_t)((newline ? newline : end) - at));
            if (!newline)
                break;
            consider_line(line, &search);
            text = FG_TEXT(line);
            at = newline + 1;
        }
    }
    fg_close(fd);
    return search.is_found ? FG_YES : length == 0 ? FG_NO : FG_CANNOT_TELL;
}

enum fg_answer fg_marks_are_made(void)
{
    if (mark_count)
        return FG_YES;
    uintptr_t bound;
    if (watched_slot && fg_peek(&bound, watched_slot, sizeof bound) &&
        bound == (uintptr_t)watch_madvise)
        return FG_NO;

    /* Fork support cannot be turned on once memory is registered, nor ever turned off. */
    static enum fg_answer from_smaps = FG_CANNOT_TELL;
    if (from_smaps == FG_CANNOT_TELL)
        from_smaps = search_smaps("/proc/self/smaps", 0);
    return from_smaps;
}

bool fg_marks_cover(uintptr_t address, pid_t parent)
{
    for (size_t i = 0; i < mark_count && i < FG_COUNT(recent); i++) {
        if (address >= recent[i].start && address < recent[i].end)
            return true;
    }
    char path[48];
    struct fg_text text = FG_TEXT(path);
    fg_text_add(&text, "/proc/");
    fg_text_number(&text, parent);
    fg_text_add(&text, "/smaps");
    return address && search_smaps(path, address) == FG_YES;
}
