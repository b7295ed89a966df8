/* Reads an object's dynamic section, and looks up symbols in it without calling the loader. */
#pragma once

#include "loader/objects.h"

struct fg_dynamic {
    uintptr_t base;
    uintptr_t symbols, strings, versions, gnu_hash, sysv_hash;
    struct {
        uintptr_t start;
        size_t size;
    } relocations[2]; /* .rela.dyn and .rela.plt */
    bool stable;
};

bool fg_dynamic_read(const struct fg_object *object, bool stable, struct fg_dynamic *dynamic);

/* Calls visit with the address of each definition of name: there is one per symbol version. */
typedef void (*fg_definition_visitor)(uintptr_t entry, const Elf64_Sym *symbol, bool is_default,
                                      void *context);
void fg_dynamic_each_definition(const struct fg_dynamic *dynamic, const char *name,
                                fg_definition_visitor visit, void *context);

/* The address of name in this object, or 0. */
uintptr_t fg_dynamic_lookup(const struct fg_dynamic *dynamic, const char *name);
uintptr_t fg_object_lookup(const struct fg_object *object, const char *name, bool stable);

/* The first definition in any object but the shim, or 0. */
uintptr_t fg_lookup(const char *name, bool stable);

/* The value of a DT_* entry, or 0. */
uintptr_t fg_object_dynamic_value(const struct fg_object *object, int64_t tag);

bool fg_object_needs(const struct fg_object *object, const char *library_prefix);

/* Visits each GOT slot of a stable object, and each other word that holds a symbol's address. */
typedef void (*fg_slot_visitor)(const struct fg_object *object, uintptr_t slot, const char *name,
                                void *context);
void fg_object_each_slot(const struct fg_object *object, fg_slot_visitor visit, void *context);
/* Where a stable object's thread-local variables are, from fg_thread_pointer. Only those of the
 * initial-exec model. Returns how many it stored. */
size_t fg_object_tls_offsets(const struct fg_object *object, intptr_t *offsets, size_t room);
/* The GOT slot through which a stable object calls a function, or 0. */
uintptr_t fg_object_import_slot(const struct fg_object *object, const char *name);
