#include "stacks/python/elision.h"

#include <string.h>

#include "catalogue.h"

#define LOWER_CASE "abcdefghijklmnopqrstuvwxyz"
#define ALPHANUMERIC LOWER_CASE "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
#define MAX_OPTION_LENGTH 32
#define MAX_NESTING 8

struct literal {
    const char *start, *end;
    size_t quote_length;
    bool is_closed;
};

static bool is_one_of(char byte, const char *set)
{
    return byte && strchr(set, byte);
}

static bool is_harmless(const char *word, size_t length)
{
    if (length == 1 + (size_t)(word[0] == '-') && is_one_of(word[length - 1], ALPHANUMERIC))
        return true;
    if (fg_starts_with(word, "--"))
        return length <= MAX_OPTION_LENGTH && strspn(word, LOWER_CASE "-") >= length;
    return fg_is_among(fg_harmless_words, word, length);
}

static void add_harmless_prefix(struct fg_text *text, const char *at, const char *end)
{
    while (at < end) {
        size_t length = 0;
        while (at + length < end && !is_one_of(at[length], " ="))
            length++;
        if (length && !is_harmless(at, length)) {
            fg_text_add(text, "...");
            return;
        }
        fg_text_add_bytes(text, at, length ? length : 1);
        at += length ? length : 1;
    }
}

/* Whether the quote has the prefix of an f-string or a t-string. */
static bool is_format_string(const char *source, const char *quote)
{
    size_t length = 0;
    while (quote - length > source && is_one_of(*(quote - length - 1), ALPHANUMERIC "_"))
        length++;
    const char *prefix = quote - length;
    if (length == 2 && (is_one_of(prefix[0], "rR") || is_one_of(prefix[1], "rR")))
        return is_one_of(prefix[0], "fFtT") || is_one_of(prefix[1], "fFtT");
    return length == 1 && is_one_of(prefix[0], "fFtT");
}

static struct literal read_literal(const char *source, const char *start, int nesting)
{
    const size_t quote_length = start[1] == start[0] && start[2] == start[0] ? 3 : 1;
    const bool is_formatted = nesting < MAX_NESTING && is_format_string(source, start);
    const char *at = start + quote_length;
    size_t braces = 0;
    while (*at) {
        if (braces && is_one_of(*at, "'\"")) {
            const struct literal inner = read_literal(source, at, nesting + 1);
            at = inner.end;
            braces *= inner.is_closed; /* An unpaired quote is a format's fill character. */
        } else if (braces) {
            braces += (size_t)((*at == '{') - (*at == '}'));
            at++;
        } else if (strncmp(at, start, quote_length) == 0) {
            return (struct literal){start, at + quote_length, quote_length, true};
        } else if (*at == '\n' && quote_length == 1) {
            break;
        } else if ((*at == '\\' && at[1]) || (*at == '{' && at[1] == '{')) {
            at += 2;
        } else {
            braces = *at++ == '{' && is_formatted;
        }
    }
    return (struct literal){start, at, quote_length, false};
}

static void add_literal(struct fg_text *text, struct literal literal, const char *line)
{
    fg_text_add_bytes(text, literal.start, literal.quote_length);
    if (literal.is_closed && literal.start >= line)
        add_harmless_prefix(text, literal.start + literal.quote_length,
                            literal.end - literal.quote_length);
    else
        fg_text_add(text, "...");
    fg_text_add_bytes(text, literal.start, literal.is_closed ? literal.quote_length : 0);
}

void fg_text_add_elided(struct fg_text *text, const char *source)
{
    const char *last_newline = strrchr(source, '\n');
    const char *line = last_newline ? last_newline + 1 : source;
    for (const char *at = source; *at;) {
        if (*at == '#') {
            at += strcspn(at, "\n");
        } else if (is_one_of(*at, "'\"")) {
            const struct literal literal = read_literal(source, at, 0);
            if (literal.end >= line)
                add_literal(text, literal, line);
            at = literal.end;
        } else {
            const size_t spaces = strspn(at, " ");
            const bool is_margin = spaces && (at == line || !at[spaces] || at[spaces] == '#');
            const size_t length = spaces ? spaces : 1;
            if (at >= line && !is_margin)
                fg_text_add_bytes(text, at, length);
            at += length;
        }
    }
}
