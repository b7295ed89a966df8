/* Reads a Python module or a shell script into a temporary mapping. Needs no lock. */
#pragma once

#include <stddef.h>

struct fg_source_file {
    char *text; /* NUL-terminated; NULL if the path is not a readable regular file */
    size_t size;
};

/* Reads at most max_size bytes. Free the result even if it has no text. */
struct fg_source_file fg_source_file_read(const char *path, size_t max_size);
void fg_source_file_free(struct fg_source_file file);

/* Also drops a byte-order mark, and turns tabs into spaces and CR or CRLF into "\n". */
struct fg_source_file fg_source_file_read_python(const char *path);

/* The start of a line, counted from 1, or NULL if the text has fewer lines. */
char *fg_source_find_line(char *text, int number);
