#include "secrets.h"

#include <string.h>

#include "system.h"

#define SHORTEST_TOKEN 16

static bool is_letter(char byte)
{
    return (byte | 32) >= 'a' && (byte | 32) <= 'z';
}

static bool is_in_word(char byte)
{
    return is_letter(byte) || (byte >= '0' && byte <= '9') || byte == '_' || byte == '-';
}

/* The words are separated by spaces, and "_" in one stands for "_", "-" or nothing. */
static const char *after_secret_word(const char *at)
{
    static const char words[] =
        "token secret password passwd passphrase api_key access_key "
        "private_key secret_key credentials credential bearer authorization ";
    for (const char *word = words; *word; word = strchr(word, ' ') + 1) {
        const char *rest = at, *wanted = word;
        for (; *wanted == '_' || (is_letter(*rest) && (*rest | 32) == *wanted); wanted++)
            rest += *wanted != '_' || *rest == '_' || *rest == '-';
        if (*wanted == ' ' && !is_in_word(*rest))
            return rest;
    }
    return NULL;
}

static const char *after_token_prefix(const char *at)
{
    static const char prefixes[] = "hf_ ghp_ github_pat_ glpat- sk- xoxb- xoxp- AKIA ";
    for (const char *prefix = prefixes; *prefix; prefix = strchr(prefix, ' ') + 1) {
        const size_t length = strcspn(prefix, " ");
        size_t rest = 0;
        while (strncmp(at, prefix, length) == 0 && is_in_word(at[length + rest]))
            rest++;
        if (rest >= SHORTEST_TOKEN)
            return at + length;
    }
    return NULL;
}

/* Where a secret begins, if the text at this spot announces one. */
static const char *find_secret(const char *line, const char *at)
{
    const char *after = after_secret_word(at);
    if (after) {
        const size_t gap = strspn(after, " =:,\"']");
        return gap ? after + gap : NULL;
    }
    if (fg_starts_with(at, "://")) {
        const char *colon = at + 3 + strcspn(at + 3, ":/@ \"'");
        const char *end = colon + strcspn(colon, "/@ \"'");
        return *colon == ':' && (*end == '@' || !*end) ? colon + 1 : NULL;
    }
    return at == line || !is_in_word(at[-1]) ? after_token_prefix(at) : NULL;
}

void fg_text_add_masked(struct fg_text *text, const char *line)
{
    char quote = 0; /* that opened the literal which we are in */
    const char *secret = NULL;
    for (const char *at = line; *at;) {
        if (at == secret && quote) {
            fg_text_add(text, "***");
            while (*at && *at != quote)
                at += *at == '\\' && at[1] ? 2 : 1;
            secret = NULL;
            continue;
        }
        if (!secret || at >= secret)
            secret = find_secret(line, at);
        const size_t length = *at == '\\' && at[1] ? 2 : 1;
        if (*at == quote || (!quote && (*at == '"' || *at == '\'')))
            quote = quote ? 0 : *at;
        fg_text_add_bytes(text, at, length);
        at += length;
    }
}
