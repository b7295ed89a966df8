#include "stacks/python/source_line.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stacks/python/elision.h"

#define LARGEST_SOURCE (16 << 20)

/* Ends the source after that line, with "\n" for each kind of line ending and a space for a tab.
 * Returns false if it has fewer lines. */
static bool end_after_line(char *source, int wanted)
{
    char *kept = source;
    int line = 1;
    for (const char *byte = source; *byte; byte++) {
        if (byte[0] == '\r' && byte[1] == '\n')
            continue;
        const bool is_newline = *byte == '\n' || *byte == '\r';
        if (is_newline && line == wanted)
            break;
        line += is_newline;
        *kept++ = is_newline ? '\n' : *byte == '\t' ? ' ' : *byte;
    }
    *kept = '\0';
    return line == wanted;
}

static void mark_if_cut(struct fg_text *text)
{
    static const char ellipsis[] = "...";
    if (fg_text_room(text))
        return;
    text->length -= sizeof ellipsis - 1;
    while (text->length && (text->data[text->length] & 0xc0) == 0x80)
        text->length--; /* Back to the start of a character. */
    fg_text_add(text, ellipsis);
}

void fg_source_line(const struct fg_frame *where, char *into, size_t size)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    struct fg_text text = fg_text_over(into, size);

    /* A script may have come from a pipe or a device, where even opening it has effects. */
    struct stat status;
    if (where->file[0] != '/' || !fg_stat(where->file, &status) || !S_ISREG(status.st_mode) ||
        status.st_size > LARGEST_SOURCE)
        return;
    const size_t room = (size_t)status.st_size + 1;
    char *file = fg_map(room);
    if (!file)
        return;
    fg_read_file(where->file, file, room);
    char *source = file + (fg_starts_with(file, byte_order_mark) ? strlen(byte_order_mark) : 0);
    if (end_after_line(source, where->line))
        fg_text_add_elided(&text, source);
    syscall(SYS_munmap, file, room);
    mark_if_cut(&text);
}
