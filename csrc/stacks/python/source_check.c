#include "stacks/python/source_check.h"

#include <fcntl.h>
#include <string.h>

#include "base/system.h"
#include "base/text.h"

#define MOST_DECORATOR_LINES 100
#define MOST_COMPREHENSION_LINES 20

static struct {
    int fd;
    uint64_t offset;
    ssize_t used, length;
    char buffer[4096];
} reader;

/* Without its indent, and cut short if it is long. NULL at the end of the file. */
static const char *next_line(void)
{
    static char line[512];
    struct fg_text text = FG_TEXT(line);
    for (;;) {
        if (reader.used >= reader.length) {
            reader.used = 0;
            reader.length =
                fg_read_at(reader.fd, reader.buffer, sizeof reader.buffer, reader.offset);
            if (reader.length <= 0)
                return text.length ? line : NULL;
            reader.offset += (size_t)reader.length;
        }
        const char byte = reader.buffer[reader.used++];
        if (byte == '\n')
            return line;
        /* No statement that we look for starts with a byte-order mark's bytes. */
        if (byte != '\r' && (text.length || !strchr(" \t\xef\xbb\xbf", byte)))
            fg_text_add_bytes(&text, &byte, 1);
    }
}

/* NULL if the text does not start with that word. */
static const char *after_keyword(const char *text, const char *keyword)
{
    const size_t length = strlen(keyword);
    const size_t spaces = fg_starts_with(text, keyword) ? strspn(text + length, " \t") : 0;
    return spaces ? text + length + spaces : NULL;
}

static bool starts_definition(const char *line, const char *name)
{
    const int most_lines = line[0] == '@' ? MOST_DECORATOR_LINES : 1;
    for (int seen = 0; line && seen < most_lines; seen++, line = next_line()) {
        const char *defined = after_keyword(after_keyword(line, "async") ?: line, "def")
                                  ?: after_keyword(line, "class");
        if (defined)
            return fg_starts_with(defined, name) && strcspn(defined, "([: \t") == strlen(name);
    }
    return false;
}

static bool starts_comprehension(const char *line)
{
    if (!line[strcspn(line, "([{")])
        return false;
    for (int seen = 0; line && seen < MOST_COMPREHENSION_LINES; seen++, line = next_line()) {
        const bool is_loop = fg_ends_with(line, ":");
        if (strstr(line, " for ") || (after_keyword(line, "for") && !is_loop))
            return true;
    }
    return false;
}

static bool starts_code(const char *line, const char *name)
{
    if (strcmp(name, "<lambda>") == 0)
        return strstr(line, "lambda");
    if (strcmp(name, "<genexpr>") == 0 || fg_ends_with(name, "comp>"))
        return starts_comprehension(line);
    return starts_definition(line, name);
}

static enum fg_source_match compare(const char *file, const char *name, int first_line)
{
    /* A script may have come from a pipe or a device, where even opening it has effects. */
    struct stat status;
    reader.fd = fg_stat(file, &status) && S_ISREG(status.st_mode) ? fg_open(file, O_RDONLY) : -1;
    if (reader.fd < 0)
        return FG_SOURCE_UNREADABLE;
    reader.offset = reader.used = reader.length = 0;
    const char *line = next_line();
    for (int number = 1; line && number < first_line; number++)
        line = next_line();
    const bool matches = line && starts_code(line, name);
    fg_close(reader.fd);
    return matches ? FG_SOURCE_MATCHES : FG_SOURCE_DIFFERS;
}

enum fg_source_match fg_python_source_match(const char *file, const char *name, int first_line)
{
    /* Every walk of a stack asks again, and a fork makes several. */
    static struct answer {
        uint64_t question;
        enum fg_source_match match;
    } answers[64];
    const uint64_t question = fg_hash_number(
        fg_hash_string(fg_hash_string(FG_HASH_START, file), name), (uint64_t)first_line);
    struct answer *answer = &answers[(question >> 32) % FG_COUNT(answers)];
    if (answer->question != question || answer->match == FG_SOURCE_UNREADABLE)
        *answer = (struct answer){question, compare(file, name, first_line)};
    return answer->match;
}
