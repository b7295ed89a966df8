/* Reads CPython's strings and dicts without the GIL. "stable" is as for fg_load. */
#pragma once

#include "base/text.h"
#include "stacks/python/interpreter.h"

/* These two give 0 for an address that cannot be read. */
static inline uintptr_t fg_word_at(uintptr_t address, bool stable)
{
    uintptr_t word;
    return fg_load(&word, address, sizeof word, stable) ? word : 0;
}

static inline int32_t fg_int_at(uintptr_t address, bool stable)
{
    int32_t number;
    return fg_load(&number, address, sizeof number, stable) ? number : 0;
}

bool fg_python_has_type(const struct fg_python *python, uintptr_t object, uintptr_t type,
                        bool stable);

/* Adds a str as UTF-8. False if the object is none. */
bool fg_python_add_string(const struct fg_python *python, struct fg_text *text, uintptr_t string,
                          bool stable);

/* The value of a name that Python puts near the start of a module's globals, or 0. */
uintptr_t fg_python_global(const struct fg_python *python, uintptr_t globals, const char *name);
