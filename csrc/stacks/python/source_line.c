#include "stacks/python/source_line.h"

#include <string.h>

#include "stacks/python/elision.h"
#include "stacks/source_file.h"

static void mark_if_truncated(struct fg_text *text)
{
    static const char ellipsis[] = "...";
    if (fg_text_room(text))
        return;
    text->length -= sizeof ellipsis - 1;
    while (text->length && (text->data[text->length] & 0xc0) == 0x80)
        text->length--; /* Do not cut a UTF-8 character in two. */
    fg_text_add(text, ellipsis);
}

void fg_source_line(const struct fg_frame *where, char *into, size_t size)
{
    struct fg_text text = fg_text_over(into, size);
    if (where->file[0] != '/')
        return;
    const struct fg_source_file file = fg_source_file_read_python(where->file);
    char *line = fg_source_find_line(file.text, where->line);
    if (line) {
        line[strcspn(line, "\n")] = '\0';
        fg_text_add_elided(&text, file.text);
    }
    fg_source_file_free(file);
    mark_if_truncated(&text);
}
