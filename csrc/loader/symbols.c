#include "loader/symbols.h"

#include <fcntl.h>
#include <string.h>
#include <sys/auxv.h>

#include "base/procfs.h"
#include "loader/target_process.h"

/* Reading a larger .symtab would delay the fork by milliseconds, so .dynsym is used instead. */
#define MAX_SYMTAB_SIZE (4u << 20)
#define MAX_SECTIONS 128

bool fg_reads_large_symtabs;

/* Read in pieces rather than mapped, so that the tables never count towards the job's memory. */
static union {
    Elf64_Sym symbols[512];
    Elf64_Shdr sections[MAX_SECTIONS];
    char path[FG_PATH_SIZE];
} scratch;

static bool is_the_loaded_file(const struct fg_object *object, const Elf64_Ehdr *on_disk)
{
    const struct fg_target *other = fg_other_process();
    /* For a program that was started as "ld.so program", /proc/self/exe is the loader. */
    if (fg_object_is_program(object))
        return object->base + on_disk->e_entry == (other ? other->entry : getauxval(AT_ENTRY));
    Elf64_Ehdr loaded;
    return fg_peek(&loaded, object->base, sizeof loaded) &&
           memcmp(&loaded, on_disk, sizeof loaded) == 0;
}

static bool find_table(int fd, const struct fg_object *object, Elf64_Shdr *table,
                       Elf64_Shdr *strings)
{
    Elf64_Ehdr header;
    if (fg_read_at(fd, &header, sizeof header, 0) != sizeof header ||
        !is_the_loaded_file(object, &header))
        return false;
    const size_t count = header.e_shnum < MAX_SECTIONS ? header.e_shnum : MAX_SECTIONS;
    const size_t size = count * sizeof(Elf64_Shdr);
    if (fg_read_at(fd, scratch.sections, size, header.e_shoff) != (ssize_t)size)
        return false;

    const Elf64_Shdr *best = NULL;
    for (const Elf64_Shdr *section = scratch.sections; section < scratch.sections + count;
         section++) {
        if ((section->sh_type == SHT_SYMTAB &&
             (section->sh_size <= MAX_SYMTAB_SIZE || fg_reads_large_symtabs)) ||
            (section->sh_type == SHT_DYNSYM && !best))
            best = section;
    }
    if (!best || best->sh_link >= count)
        return false;
    *table = *best;
    *strings = scratch.sections[best->sh_link];
    return true;
}

static void name_matching_queries(int fd, const Elf64_Sym *symbol, const Elf64_Shdr *strings,
                                  const struct fg_symbol_query *queries, size_t count)
{
    if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC)
        return;
    for (const struct fg_symbol_query *query = queries; query < queries + count; query++) {
        if (query->offset - symbol->st_value >= symbol->st_size || query->name[0])
            continue;
        const ssize_t length =
            fg_read_at(fd, query->name, FG_NAME_SIZE - 1, strings->sh_offset + symbol->st_name);
        query->name[length > 0 ? length : 0] = '\0';
    }
}

static int open_file_of(const struct fg_object *object)
{
    const struct fg_target *other = fg_other_process();
    if (fg_object_is_program(object))
        return fg_open(fg_proc_path(other ? other->pid : 0, 0, "exe").text, O_RDONLY);

    struct fg_text path = FG_TEXT(scratch.path);
    char first;
    /* Another process has its own working directory, and perhaps its own mounts. */
    if (other && fg_peek(&first, object->name, 1))
        fg_text_add(&path, fg_proc_path(other->pid, 0, first == '/' ? "root" : "cwd/").text);
    fg_object_path(object, scratch.path + path.length, fg_text_room(&path));
    return fg_open(scratch.path, O_RDONLY);
}

void fg_symbols_name(const struct fg_object *object, const struct fg_symbol_query *queries,
                     size_t count)
{
    for (size_t i = 0; i < count; i++)
        queries[i].name[0] = '\0';

    const int fd = open_file_of(object);
    if (fd < 0)
        return;
    Elf64_Shdr table, strings;
    if (find_table(fd, object, &table, &strings)) {
        for (uint64_t done = 0; done < table.sh_size; done += sizeof scratch.symbols) {
            const uint64_t left = table.sh_size - done;
            const ssize_t length = fg_read_at(
                fd, scratch.symbols, left < sizeof scratch.symbols ? left : sizeof scratch.symbols,
                table.sh_offset + done);
            if (length <= 0)
                break;
            for (size_t i = 0; i < (size_t)length / sizeof(Elf64_Sym); i++)
                name_matching_queries(fd, &scratch.symbols[i], &strings, queries, count);
        }
    }
    fg_close(fd);
}
