/* Checks that a source file still holds a code object. The caller holds the lock. */
#pragma once

enum fg_source_match {
    FG_SOURCE_UNREADABLE,
    FG_SOURCE_MATCHES,
    FG_SOURCE_DIFFERS,
};

/* Whether the function, class, lambda or comprehension of that name starts on that line. */
enum fg_source_match fg_python_source_match(const char *file, const char *name, int first_line);
