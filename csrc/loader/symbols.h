/* Reads function names from an object's file, which also has those that are not exported. */
#pragma once

#include "loader/objects.h"

struct fg_symbol_query {
    uintptr_t offset; /* from the object's base */
    char *name;       /* FG_NAME_SIZE bytes; left empty when no function covers the offset */
};

/* Hold the lock. */
void fg_symbols_name(const struct fg_object *object, const struct fg_symbol_query *queries,
                     size_t count);

/* Set it only while no fork waits for the answer. */
extern bool fg_reads_large_symtabs;
