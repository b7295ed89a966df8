#include "loader/dynamic.h"

#include <string.h>

#include "base/text.h"

#if defined(__x86_64__)
#define IS_ADDRESS_SLOT(type)                                                                      \
    ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT || (type) == R_X86_64_64)
#define TLS_OFFSET_SLOT R_X86_64_TPOFF64
#elif defined(__aarch64__)
#define IS_ADDRESS_SLOT(type)                                                                      \
    ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT || (type) == R_AARCH64_ABS64)
#define TLS_OFFSET_SLOT 1030 /* Its name differs between releases of elf.h. */
#else
#error "forkguard supports x86-64 and aarch64"
#endif

#define HIDDEN_VERSION 0x8000
#define MAX_CHAIN_LENGTH 4096 /* ends the walk if the table was freed while we read it */

/* The loader makes these addresses absolute, except in read-only sections such as the vDSO's. */
static uintptr_t absolute(uintptr_t base, const Elf64_Dyn *entry)
{
    return entry->d_un.d_ptr < base ? base + entry->d_un.d_ptr : entry->d_un.d_ptr;
}

static bool next_entry(uintptr_t *at, Elf64_Dyn *entry, bool stable)
{
    const bool is_read = *at && fg_load(entry, *at, sizeof *entry, stable);
    *at += sizeof *entry;
    return is_read && entry->d_tag != DT_NULL;
}

bool fg_dynamic_read(const struct fg_object *object, bool stable, struct fg_dynamic *dynamic)
{
    *dynamic = (struct fg_dynamic){.base = object->base, .stable = stable};
    size_t relative_size = 0;
    Elf64_Dyn entry;
    for (uintptr_t at = object->dynamic; next_entry(&at, &entry, stable);) {
        const uintptr_t address = absolute(object->base, &entry);
        const Elf64_Sxword tag = entry.d_tag;
        if (tag == DT_SYMTAB)
            dynamic->symbols = address;
        else if (tag == DT_STRTAB)
            dynamic->strings = address;
        else if (tag == DT_VERSYM)
            dynamic->versions = address;
        else if (tag == DT_GNU_HASH)
            dynamic->gnu_hash = address;
        else if (tag == DT_HASH)
            dynamic->sysv_hash = address;
        else if (tag == DT_RELA || tag == DT_JMPREL)
            dynamic->relocations[tag == DT_JMPREL].start = address;
        else if (tag == DT_RELASZ || tag == DT_PLTRELSZ)
            dynamic->relocations[tag == DT_PLTRELSZ].size = entry.d_un.d_val;
        else if (tag == DT_RELACOUNT)
            relative_size = entry.d_un.d_val * sizeof(Elf64_Rela);
    }
    /* Skip the relative relocations, which come first and name no symbol. Python has very many. */
    if (relative_size <= dynamic->relocations[0].size) {
        dynamic->relocations[0].start += relative_size;
        dynamic->relocations[0].size -= relative_size;
    }
    return dynamic->symbols && dynamic->strings;
}

struct search {
    const struct fg_dynamic *dynamic;
    const char *name;
    fg_definition_visitor visit;
    void *context;
};

static uint32_t word_at(const struct search *search, uintptr_t table, size_t index)
{
    uint32_t word;
    return fg_load(&word, table + index * 4, 4, search->dynamic->stable) ? word : 0;
}

static bool has_name(const struct search *search, const Elf64_Sym *symbol)
{
    const uintptr_t address = search->dynamic->strings + symbol->st_name;
    char copy[64];
    if (search->dynamic->stable)
        return strcmp((const char *)address, search->name) == 0;
    return fg_peek_string(copy, address, sizeof copy) && strcmp(copy, search->name) == 0;
}

static void visit_if_match(const struct search *search, uint32_t index)
{
    const struct fg_dynamic *dynamic = search->dynamic;
    const uintptr_t entry = dynamic->symbols + index * sizeof(Elf64_Sym);
    Elf64_Sym symbol;
    if (!fg_load(&symbol, entry, sizeof symbol, dynamic->stable) || symbol.st_shndx == SHN_UNDEF ||
        !has_name(search, &symbol))
        return;
    uint16_t version = 0;
    if (dynamic->versions)
        fg_load(&version, dynamic->versions + index * sizeof version, sizeof version,
                dynamic->stable);
    search->visit(entry, &symbol, !(version & HIDDEN_VERSION), search->context);
}

static void search_gnu_table(const struct search *search, uintptr_t table)
{
    uint32_t hash = 5381;
    for (const char *letter = search->name; *letter; letter++)
        hash = hash * 33 + (unsigned char)*letter;

    const uint32_t bucket_count = word_at(search, table, 0), first = word_at(search, table, 1);
    if (!bucket_count)
        return;
    const uintptr_t buckets = table + 16 + (uintptr_t)word_at(search, table, 2) * 8;
    uint32_t index = word_at(search, buckets, hash % bucket_count);
    for (int step = 0; index && index >= first && step < MAX_CHAIN_LENGTH; step++, index++) {
        const uint32_t link = word_at(search, buckets, (size_t)bucket_count + index - first);
        if ((link | 1) == (hash | 1))
            visit_if_match(search, index);
        if (link & 1)
            break;
    }
}

static void search_sysv_table(const struct search *search, uintptr_t table)
{
    uint32_t hash = 0;
    for (const char *letter = search->name; *letter; letter++) {
        hash = (hash << 4) + (unsigned char)*letter;
        hash = (hash ^ ((hash & 0xf0000000) >> 24)) & 0x0fffffff;
    }

    const uint32_t bucket_count = word_at(search, table, 0);
    if (!bucket_count)
        return;
    uint32_t index = word_at(search, table, 2 + hash % bucket_count);
    for (int step = 0; index && step < MAX_CHAIN_LENGTH; step++) {
        visit_if_match(search, index);
        index = word_at(search, table, (size_t)2 + bucket_count + index);
    }
}

void fg_dynamic_each_definition(const struct fg_dynamic *dynamic, const char *name,
                                fg_definition_visitor visit, void *context)
{
    const struct search search = {dynamic, name, visit, context};
    if (dynamic->gnu_hash)
        search_gnu_table(&search, dynamic->gnu_hash);
    else if (dynamic->sysv_hash)
        search_sysv_table(&search, dynamic->sysv_hash);
}

static void keep_best(uintptr_t entry, const Elf64_Sym *symbol, bool is_default, void *context)
{
    (void)entry;
    uintptr_t *value = context;
    if (is_default || !*value)
        *value = symbol->st_value;
}

uintptr_t fg_dynamic_lookup(const struct fg_dynamic *dynamic, const char *name)
{
    uintptr_t value = 0;
    fg_dynamic_each_definition(dynamic, name, keep_best, &value);
    return value ? dynamic->base + value : 0;
}

uintptr_t fg_object_lookup(const struct fg_object *object, const char *name, bool stable)
{
    struct fg_dynamic dynamic;
    return fg_dynamic_read(object, stable, &dynamic) ? fg_dynamic_lookup(&dynamic, name) : 0;
}

uintptr_t fg_lookup(const char *name, bool stable)
{
    for (struct fg_object object = {0}; fg_object_next(&object, stable);) {
        const uintptr_t address =
            fg_object_is_shim(&object) ? 0 : fg_object_lookup(&object, name, stable);
        if (address)
            return address;
    }
    return 0;
}

uintptr_t fg_object_dynamic_value(const struct fg_object *object, int64_t tag)
{
    Elf64_Dyn entry;
    for (uintptr_t at = object->dynamic; next_entry(&at, &entry, false);) {
        if (entry.d_tag == tag)
            return entry.d_un.d_val;
    }
    return 0;
}

bool fg_object_needs(const struct fg_object *object, const char *library_prefix)
{
    struct fg_dynamic dynamic;
    if (!fg_dynamic_read(object, false, &dynamic))
        return false;
    Elf64_Dyn entry;
    char name[FG_NAME_SIZE];
    for (uintptr_t at = object->dynamic; next_entry(&at, &entry, false);) {
        if (entry.d_tag == DT_NEEDED &&
            fg_peek_string(name, dynamic.strings + entry.d_un.d_val, sizeof name) &&
            fg_starts_with(name, library_prefix))
            return true;
    }
    return false;
}

/* Visits every slot, or with "import" returns the first that imports that name. The calls' table
 * comes first: it is the short one, and every Python's start looks for an import. */
static uintptr_t walk_slots(const struct fg_object *object, const char *import,
                            fg_slot_visitor visit, void *context)
{
    struct fg_dynamic dynamic;
    if (!fg_dynamic_read(object, true, &dynamic))
        return 0;
    for (size_t table = FG_COUNT(dynamic.relocations); table--;) {
        const Elf64_Rela *entries = (const Elf64_Rela *)dynamic.relocations[table].start;
        const size_t count = entries ? dynamic.relocations[table].size / sizeof *entries : 0;
        for (const Elf64_Rela *entry = entries; entry < entries + count; entry++) {
            const uintptr_t slot = object->base + entry->r_offset;
            if (!IS_ADDRESS_SLOT(ELF64_R_TYPE(entry->r_info)) || slot % sizeof slot)
                continue;
            const Elf64_Sym *symbol =
                (const Elf64_Sym *)dynamic.symbols + ELF64_R_SYM(entry->r_info);
            const char *name = (const char *)dynamic.strings + symbol->st_name;
            if (!import)
                visit(object, slot, name, context);
            else if (symbol->st_shndx == SHN_UNDEF && strcmp(name, import) == 0)
                return slot;
        }
    }
    return 0;
}

void fg_object_each_slot(const struct fg_object *object, fg_slot_visitor visit, void *context)
{
    walk_slots(object, NULL, visit, context);
}

size_t fg_object_tls_offsets(const struct fg_object *object, intptr_t *offsets, size_t room)
{
    struct fg_dynamic dynamic;
    if (!fg_dynamic_read(object, true, &dynamic) || !dynamic.relocations[0].start)
        return 0;
    const Elf64_Rela *entries = (const Elf64_Rela *)dynamic.relocations[0].start;
    size_t count = 0;
    for (size_t i = 0; i < dynamic.relocations[0].size / sizeof *entries && count < room; i++) {
        if (ELF64_R_TYPE(entries[i].r_info) == TLS_OFFSET_SLOT)
            offsets[count++] = *(const intptr_t *)(object->base + entries[i].r_offset);
    }
    return count;
}

uintptr_t fg_object_import_slot(const struct fg_object *object, const char *name)
{
    return walk_slots(object, name, NULL, NULL);
}
