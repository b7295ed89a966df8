/* Strings without stdio or malloc. A text is always NUL-terminated, and drops what does not fit. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct fg_text {
    char *data;
    size_t size;
    size_t length;
};

#define FG_TEXT(array) fg_text_over((array), sizeof(array))

struct fg_text fg_text_over(char *data, size_t size);
size_t fg_text_room(const struct fg_text *text);
void fg_text_add(struct fg_text *text, const char *string);
void fg_text_add_bytes(struct fg_text *text, const char *bytes, size_t count);
void fg_text_number(struct fg_text *text, int64_t number);
void fg_text_hex(struct fg_text *text, uint64_t number, int min_digits);

/* A small printf. It knows only %s, %d, %u and %x; the numbers may have "l" and a zero padding. */
void fg_text_format(struct fg_text *text, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* The same, but replaces the content of an array. */
#define FG_FORMAT(array, ...)                                                                      \
    fg_text_format(&(struct fg_text){array, sizeof(array), 0}, __VA_ARGS__)

/* "12 KiB", "64 MiB" or "30 GiB" */
void fg_text_size(struct fg_text *text, int64_t kib);

/* Adds untrusted text. Escapes control characters, invalid UTF-8 and commands for CI runners. */
void fg_text_printable(struct fg_text *text, const char *string);

/* The length of the well-formed UTF-8 character at bytes, or 0. */
size_t fg_utf8_length(const char *bytes);

void fg_copy(char *into, size_t size, const char *string);
bool fg_starts_with(const char *string, const char *prefix);
bool fg_ends_with(const char *string, const char *suffix);
/* Whether the word is in a list such as "one two three ". A space follows each word. */
bool fg_is_among(const char *list, const char *word, size_t length);
/* Copies the first word of such a list, and steps past it. False at the end of the list. */
bool fg_next_word(const char **list, char *word, size_t size);
const char *fg_basename(const char *path);

/* Reads leading decimal digits; -1 if there are none or too many. */
int64_t fg_parse_number(const char *string, const char **rest);

uintptr_t fg_parse_hex(const char *string, const char **rest);

/* The number after a label such as "VmPin:" in a file of /proc, or -1. */
int64_t fg_labelled_number(const char *file, const char *label);

#define FG_HASH_START UINT64_C(0xcbf29ce484222325)
uint64_t fg_hash_string(uint64_t hash, const char *string);
uint64_t fg_hash_number(uint64_t hash, uint64_t number);
