#include "stacks/python/source_check.h"

#include <string.h>

#include "base/system.h"
#include "base/text.h"
#include "stacks/source_file.h"

#define MAX_DECORATOR_LINES 100
#define MAX_COMPREHENSION_LINES 20

static char *unread; /* the rest of the file that is being checked, or NULL */

/* Returns the next line without its indentation, or NULL at the end of the file. */
static const char *next_line(void)
{
    char *line = unread;
    unread = fg_source_find_line(line, 2);
    if (unread)
        unread[-1] = '\0';
    return line ? line + strspn(line, " ") : NULL;
}

/* Skips the keyword and the spaces after it. NULL if the text does not start with it. */
static const char *after_keyword(const char *text, const char *keyword)
{
    const size_t length = strlen(keyword);
    const size_t spaces = fg_starts_with(text, keyword) ? strspn(text + length, " ") : 0;
    return spaces ? text + length + spaces : NULL;
}

static bool starts_definition(const char *line, const char *name)
{
    const int max_lines = line[0] == '@' ? MAX_DECORATOR_LINES : 1;
    for (int seen = 0; line && seen < max_lines; seen++, line = next_line()) {
        const char *defined = after_keyword(after_keyword(line, "async") ?: line, "def")
                                  ?: after_keyword(line, "class");
        if (defined)
            return fg_starts_with(defined, name) && strcspn(defined, "([: ") == strlen(name);
    }
    return false;
}

static bool starts_comprehension(const char *line)
{
    if (!line[strcspn(line, "([{")])
        return false;
    for (int seen = 0; line && seen < MAX_COMPREHENSION_LINES; seen++, line = next_line()) {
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

static enum fg_source_match compare(const char *path, const char *name, int first_line)
{
    const struct fg_source_file file = fg_source_file_read_python(path);
    if (!file.text)
        return FG_SOURCE_UNREADABLE;
    unread = fg_source_find_line(file.text, first_line);
    const bool matches = unread && starts_code(next_line(), name);
    fg_source_file_free(file);
    return matches ? FG_SOURCE_MATCHES : FG_SOURCE_DIFFERS;
}

enum fg_source_match fg_python_source_match(const char *file, const char *name, int first_line)
{
    /* Cached, because one fork walks the same stack several times. */
    static struct entry {
        uint64_t key;
        enum fg_source_match match;
    } cache[64];
    const uint64_t key = fg_hash_number(fg_hash_string(fg_hash_string(FG_HASH_START, file), name),
                                        (uint64_t)first_line);
    struct entry *cached = &cache[(key >> 32) % FG_COUNT(cache)];
    if (cached->key != key || cached->match == FG_SOURCE_UNREADABLE)
        *cached = (struct entry){key, compare(file, name, first_line)};
    return cached->match;
}
