/* Decodes a code object's line table. */
#pragma once

#include "base/system.h"
#include "stacks/python/layout.h"

struct fg_line_table {
    enum fg_line_format format;
    uintptr_t bytes;
    size_t size;
    int first_line;
    bool stable;
};

/* The line of the instruction that starts offset bytes into the code. */
int fg_python_line_at(const struct fg_line_table *table, int64_t offset);
