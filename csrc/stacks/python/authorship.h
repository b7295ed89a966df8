/* Classifies a Python file as the user's or a library's, by its path alone. */
#pragma once

#include "base/text.h"

enum fg_author {
    FG_BY_USER,
    FG_BY_PACKAGE,   /* an installed package */
    FG_BY_FRAMEWORK, /* an installed package in forkguard/catalogue/frameworks.py */
    FG_BY_PYTHON,    /* the standard library, and generated code */
    FG_BY_FORKGUARD,
};

struct fg_authorship {
    enum fg_author author;
    const char *package; /* the top-level package or module; points into the path */
    size_t package_length;
    size_t prefix_length; /* length of the environment's prefix for an installed file, or 0 */
};

struct fg_authorship fg_path_authorship(const char *file);
