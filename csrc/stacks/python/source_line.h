/* The source line that a record or a message quotes. */
#pragma once

#include "stacks/python/stack.h"

/* The line has no indentation and no literals, and is cut to fit. Empty if it cannot be read. */
void fg_source_line(const struct fg_frame *where, char *into, size_t size);
