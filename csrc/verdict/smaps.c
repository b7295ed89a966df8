#include "verdict/smaps.h"

#include <fcntl.h>
#include <string.h>

#include "base/procfs.h"

struct search {
    uintptr_t address;    /* 0 for any */
    uintptr_t start, end; /* of the mapping that is being read */
    bool is_memory;
    struct fg_smaps_marks found;
};

/* Drivers mark their device mappings too, but a child does not need those. */
static bool is_ordinary_memory(const char *heading)
{
    const char *device = strstr(heading, " /dev/");
    return !device || fg_starts_with(device, " /dev/zero") ||
           fg_starts_with(device, " /dev/shm/") || fg_starts_with(device, " /dev/hugepages");
}

static void parse_line(const char *line, struct search *search)
{
    const char *rest;
    const uintptr_t start = fg_parse_hex(line, &rest);
    if (rest != line && *rest == '-') {
        search->start = start;
        search->end = fg_parse_hex(rest + 1, NULL);
        search->is_memory = is_ordinary_memory(line);
        return;
    }
    const bool is_wanted =
        !search->address || (search->address >= search->start && search->address < search->end);
    if (is_wanted && search->is_memory && fg_starts_with(line, "VmFlags:") && strstr(line, " dc") &&
        !strstr(line, " io")) {
        search->found.any = FG_YES;
        if (strstr(line, " wr") && !strstr(line, " sh"))
            search->found.private_kib += (int64_t)((search->end - search->start) / 1024);
    }
}

struct fg_smaps_marks fg_smaps_find_marks(pid_t pid, uintptr_t address, int64_t enough_kib)
{
    static char part[8192];
    const int fd = fg_open(fg_proc_path(pid, 0, "smaps").text, O_RDONLY);
    if (fd < 0)
        return (struct fg_smaps_marks){.any = FG_CANNOT_TELL};

    struct search search = {.address = address};
    char line[192];
    struct fg_text text = FG_TEXT(line);
    ssize_t length = 0;
    for (uint64_t done = 0; (search.found.any == FG_NO || search.found.private_kib < enough_kib) &&
                            (length = fg_read_at(fd, part, sizeof part, done)) > 0;
         done += (size_t)length) {
        for (const char *at = part, *end = part + length; at < end;) {
            const char *newline = memchr(at, '\n', (size_t)(end - at));
            fg_text_add_bytes(&text, at, (size_t)((newline ? newline : end) - at));
            if (!newline)
                break;
            parse_line(line, &search);
            text = FG_TEXT(line);
            at = newline + 1;
        }
    }
    fg_close(fd);
    if (length < 0 && search.found.any == FG_NO)
        search.found.any = FG_CANNOT_TELL;
    return search.found;
}
