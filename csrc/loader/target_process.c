#include "loader/target_process.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>

#include "base/procfs.h"
#include "loader/dynamic.h"

#define MAX_OBJECTS 20000

static struct fg_target target;
static FG_THREAD_LOCAL bool is_open;

const struct fg_target *fg_target(void)
{
    return is_open ? &target : NULL;
}

const struct fg_target *fg_other_process(void)
{
    return is_open && target.pid ? &target : NULL;
}

static bool read_auxv(void)
{
    Elf64_auxv_t entries[64] = {0};
    fg_read_file(fg_proc_path(target.pid, 0, "auxv").text, (char *)entries, sizeof entries);
    for (size_t i = 0; i < FG_COUNT(entries); i++) {
        if (entries[i].a_type == AT_PHDR)
            target.segments = entries[i].a_un.a_val;
        else if (entries[i].a_type == AT_PHNUM)
            target.segment_count = entries[i].a_un.a_val;
        else if (entries[i].a_type == AT_ENTRY)
            target.entry = entries[i].a_un.a_val;
    }
    return target.segments != 0;
}

/* The loader's struct r_debug. */
static uintptr_t find_r_debug(void)
{
    /* Every linker puts the segment table straight after the file's header. */
    struct fg_object program = {.base = target.segments - sizeof(Elf64_Ehdr)};
    bool has_loader = false;
    Elf64_Phdr segment;
    for (size_t i = 0; i < target.segment_count &&
                       fg_peek(&segment, target.segments + i * sizeof segment, sizeof segment);
         i++) {
        has_loader |= segment.p_type == PT_INTERP;
        if (segment.p_type == PT_PHDR)
            program.base = target.segments - segment.p_vaddr;
        else if (segment.p_type == PT_DYNAMIC)
            program.dynamic = program.base + segment.p_vaddr;
    }
    if (has_loader)
        return fg_object_dynamic_value(&program, DT_DEBUG);
    target.segments = 0; /* Started as "ld.so program", so these segments are the loader's. */
    return fg_object_lookup(&program, "_r_debug", false);
}

static bool find_objects(void)
{
    struct r_debug loader;
    if (!fg_peek(&loader, find_r_debug(), sizeof loader))
        return false;
    target.first_object = (uintptr_t)loader.r_map;
    size_t count = 0;
    for (struct fg_object object = {0}; fg_object_next(&object, false); count++) {
        if (count == 0)
            target.program_dynamic = object.dynamic;
        if (count == MAX_OBJECTS) { /* A corrupt list may have a cycle. */
            target.first_object = 0;
            return false;
        }
    }
    return count > 0;
}

static void find_shim(void)
{
    for (struct fg_object object = {0}; !target.shim.name && fg_object_next(&object, false);) {
        if (fg_object_lookup(&object, "forkguard_interface", false))
            target.shim = object;
    }
}

static bool keep_if_alive(int thread, void *pid)
{
    struct fg_task task;
    if (!fg_task_read(*(pid_t *)pid, thread, &task) || task.state == 'Z')
        return true;
    target.pid = thread;
    return false;
}

const char *fg_target_open(pid_t pid)
{
    target = (struct fg_target){.pid = pid};
    is_open = true;
    fg_objects_forget_target();
    if (!pid)
        return NULL;

    fg_each_numbered_entry(fg_proc_path(pid, 0, "task").text, keep_if_alive, &pid);
    const int memory = fg_open(fg_proc_path(target.pid, 0, "mem").text, O_RDONLY);
    const bool is_denied = errno == EACCES || errno == EPERM;
    fg_peek_redirect(memory);
    if (memory < 0)
        return is_denied ? "its memory may not be read" : "its memory could not be opened";
    if (!read_auxv() || !find_objects())
        return "its libraries could not be listed";
    find_shim();
    return NULL;
}

void fg_target_close(void)
{
    is_open = false;
    fg_peek_close();
}
