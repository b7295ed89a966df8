/* Decodes a code object's line table. */
#pragma once

#include "stacks/memory.h"
#include "stacks/python/versions.h"

/* The line of the instruction that starts offset bytes into the code. */
int fg_python_line_at(enum fg_line_format format, struct fg_byte_reader *table, int first_line,
                      int64_t offset);
