#include "base/text.h"

#include <stdarg.h>
#include <string.h>

struct fg_text fg_text_over(char *data, size_t size)
{
    data[0] = '\0';
    return (struct fg_text){data, size, 0};
}

size_t fg_text_room(const struct fg_text *text)
{
    return text->size - 1 - text->length;
}

void fg_text_add_bytes(struct fg_text *text, const char *bytes, size_t count)
{
    if (count > fg_text_room(text))
        count = fg_text_room(text);
    memmove(text->data + text->length, bytes, count);
    text->length += count;
    text->data[text->length] = '\0';
}

void fg_text_add(struct fg_text *text, const char *string)
{
    fg_text_add_bytes(text, string, strlen(string));
}

static void add_digits(struct fg_text *text, uint64_t number, unsigned base, int min_digits)
{
    char digits[24];
    size_t first = sizeof digits;
    do {
        digits[--first] = "0123456789abcdef"[number % base];
        number /= base;
    } while (first > 0 && (--min_digits > 0 || number));
    fg_text_add_bytes(text, digits + first, sizeof digits - first);
}

void fg_text_number(struct fg_text *text, int64_t number)
{
    if (number < 0)
        fg_text_add(text, "-");
    add_digits(text, number < 0 ? -(uint64_t)number : (uint64_t)number, 10, 1);
}

void fg_text_hex(struct fg_text *text, uint64_t number, int min_digits)
{
    add_digits(text, number, 16, min_digits);
}

void fg_text_format(struct fg_text *text, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    for (const char *percent; (percent = strchr(format, '%')); format++) {
        fg_text_add_bytes(text, format, (size_t)(percent - format));
        const int width = (int)fg_parse_number(percent + 1, &format);
        const bool is_long = *format == 'l';
        format += is_long;
        if (*format == 's')
            fg_text_add(text, va_arg(values, const char *));
        else if (*format == 'd')
            fg_text_number(text, is_long ? va_arg(values, long) : va_arg(values, int));
        else
            add_digits(text, is_long ? va_arg(values, unsigned long) : va_arg(values, unsigned),
                       *format == 'x' ? 16 : 10, width);
    }
    fg_text_add(text, format);
    va_end(values);
}

void fg_text_size(struct fg_text *text, int64_t kib)
{
    const int shift = kib >= 10 << 20 ? 20 : kib >= 10 << 10 || (kib && kib % 1024 == 0) ? 10 : 0;
    fg_text_format(text, "%ld %s", kib >> shift, shift == 20 ? "GiB" : shift == 10 ? "MiB" : "KiB");
}

size_t fg_utf8_length(const char *bytes)
{
    const unsigned char *byte = (const unsigned char *)bytes;
    if (byte[0] < 0x80)
        return 1;
    if (byte[0] < 0xc2 || byte[0] > 0xf4)
        return 0;

    /* The second byte's range excludes overlong forms, surrogates and values above U+10FFFF. */
    const unsigned lowest = byte[0] == 0xe0 ? 0xa0 : byte[0] == 0xf0 ? 0x90 : 0x80;
    const unsigned highest = byte[0] == 0xed ? 0x9f : byte[0] == 0xf4 ? 0x8f : 0xbf;
    if (byte[1] < lowest || byte[1] > highest)
        return 0;
    const size_t length = byte[0] < 0xe0 ? 2 : byte[0] < 0xf0 ? 3 : 4;
    for (size_t i = 2; i < length; i++) {
        if ((byte[i] & 0xc0) != 0x80)
            return 0;
    }
    return length;
}

/* CI runners take "##[", "##vso[" and "##teamcity[" as commands, anywhere in a line. */
static bool ends_in_ci_command(const struct fg_text *text)
{
    size_t end = text->length;
    while (end && (text->data[end - 1] | 32) >= 'a' && (text->data[end - 1] | 32) <= 'z')
        end--;
    return end >= 2 && fg_starts_with(text->data + end - 2, "##");
}

void fg_text_printable(struct fg_text *text, const char *string)
{
    while (*string) {
        const unsigned char *byte = (const unsigned char *)string;
        const size_t length = fg_utf8_length(string);
        const bool is_control =
            byte[0] < 0x20 || byte[0] == 0x7f || (byte[0] == 0xc2 && byte[1] < 0xa0);
        const bool is_command = byte[0] == '[' && ends_in_ci_command(text);
        if (length && !is_control && !is_command) {
            fg_text_add_bytes(text, string, length);
            string += length;
        } else {
            fg_text_format(text, "\\x%02x", byte[0]);
            string++;
        }
    }
}

void fg_copy(char *into, size_t size, const char *string)
{
    struct fg_text text = fg_text_over(into, size);
    fg_text_add(&text, string);
}

bool fg_starts_with(const char *string, const char *prefix)
{
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

bool fg_ends_with(const char *string, const char *suffix)
{
    const size_t length = strlen(string), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(string + length - suffix_length, suffix) == 0;
}

bool fg_is_among(const char *list, const char *word, size_t length)
{
    for (; *list; list = strchr(list, ' ') + 1) {
        if (strcspn(list, " ") == length && strncmp(list, word, length) == 0)
            return true;
    }
    return false;
}

bool fg_next_word(const char **list, char *word, size_t size)
{
    const size_t length = strcspn(*list, " ");
    struct fg_text text = fg_text_over(word, size);
    fg_text_add_bytes(&text, *list, length);
    *list += length ? length + 1 : 0;
    return length > 0;
}

const char *fg_basename(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

int64_t fg_parse_number(const char *string, const char **rest)
{
    int64_t number = 0;
    size_t digits = 0;
    for (; string[digits] >= '0' && string[digits] <= '9'; digits++) {
        if (digits < 18)
            number = number * 10 + (string[digits] - '0');
    }
    if (rest)
        *rest = string + digits;
    return digits == 0 || digits > 18 ? -1 : number;
}

uintptr_t fg_parse_hex(const char *string, const char **rest)
{
    static const char alphabet[] = "0123456789abcdef";
    uintptr_t number = 0;
    for (const char *digit; *string && (digit = strchr(alphabet, *string)); string++)
        number = number * 16 + (uintptr_t)(digit - alphabet);
    if (rest)
        *rest = string;
    return number;
}

int64_t fg_labelled_number(const char *file, const char *label)
{
    const char *field = strstr(file, label);
    if (!field)
        return -1;
    field += strlen(label);
    return fg_parse_number(field + strspn(field, " \t"), NULL);
}

uint64_t fg_hash_number(uint64_t hash, uint64_t number)
{
    hash = (hash ^ number) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ (hash >> 29);
}

uint64_t fg_hash_string(uint64_t hash, const char *string)
{
    do {
        hash = fg_hash_number(hash, (unsigned char)*string);
    } while (*string++);
    return hash;
}
