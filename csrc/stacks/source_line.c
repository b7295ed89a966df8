#include "source_line.h"

#include "secrets.h"

#include <fcntl.h>

#define LARGEST_SOURCE (16 << 20)

static void copy_line(int fd, int wanted, struct fg_text *text)
{
    char part[1024];
    int line = 1;
    ssize_t length;
    for (uint64_t done = 0; (length = fg_read_at(fd, part, sizeof part, done)) > 0;
         done += (size_t)length) {
        for (const char *byte = part; byte < part + length; byte++) {
            if (*byte == '\n' && line++ == wanted)
                return;
            const bool is_indent = text->length == 0 && (*byte == ' ' || *byte == '\t');
            if (line == wanted && !is_indent && *byte != '\n' && *byte != '\r')
                fg_text_add_bytes(text, *byte == '\t' ? " " : byte, 1);
        }
    }
}

void fg_source_line(const struct fg_frame *where, char *into, size_t size)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf", ellipsis[] = "...";
    struct fg_text text = fg_text_over(into, size);

    /* A script may have come from a pipe or a device, where even opening it has effects. */
    struct stat status;
    if (where->file[0] != '/' || !fg_stat(where->file, &status) || !S_ISREG(status.st_mode) ||
        status.st_size > LARGEST_SOURCE)
        return;
    const int fd = fg_open(where->file, O_RDONLY);
    if (fd < 0)
        return;
    char whole[512];
    struct fg_text line = FG_TEXT(whole);
    copy_line(fd, where->line, &line);
    fg_close(fd);
    fg_text_add_masked(
        &text, whole + (fg_starts_with(whole, byte_order_mark) ? sizeof byte_order_mark - 1 : 0));

    if (fg_text_room(&text) == 0) {
        text.length -= sizeof ellipsis - 1;
        while (text.length && (into[text.length] & 0xc0) == 0x80)
            text.length--; /* Back to the start of a character. */
        fg_text_add(&text, ellipsis);
    }
}
