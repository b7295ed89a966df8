/* The text of a line of source. */
#pragma once

#include "stacks/python/stack.h"

/* Without its indentation, elided and cut to fit; empty if the file cannot be read. */
void fg_source_line(const struct fg_frame *where, char *into, size_t size);
