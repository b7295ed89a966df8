/* Whose code a Python file is, judged by its path alone. */
#pragma once

#include "base/text.h"

enum fg_author {
    FG_BY_USER,
    FG_BY_PACKAGE,   /* installed, and not known to fork on its callers' behalf */
    FG_BY_FRAMEWORK, /* installed, and known to */
    FG_BY_PYTHON,    /* the standard library, and generated code */
    FG_BY_FORKGUARD,
};

struct fg_authorship {
    enum fg_author author;
    const char *package; /* into the path: the top-level package or module */
    size_t package_length;
    size_t prefix_length; /* of the environment that holds an installed file, or 0 */
};

struct fg_authorship fg_path_authorship(const char *file);

/* The directory of the shim, which is also that of forkguard's Python code; ends in a slash. */
const char *fg_package_directory(void);
