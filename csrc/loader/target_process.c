#include "loader/target_process.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>

#include "base/procfs.h"
#include "loader/dynamic.h"

#define MOST_OBJECTS 20000

static struct fg_target subject;

/* Thread-local storage may allocate; errno's address tells the thread as well. A child that is
 * forked meanwhile may give that address to a new thread, hence the pid. */
static const int *readers_errno;
static pid_t readers_pid;

const struct fg_target *fg_target(void)
{
    const int *reader = __atomic_load_n(&readers_errno, __ATOMIC_RELAXED);
    if (!reader || reader != &errno)
        return NULL;
    return readers_pid == fg_pid() ? &subject : NULL;
}

const struct fg_target *fg_other_process(void)
{
    return subject.pid ? fg_target() : NULL;
}

static bool read_start_vector(void)
{
    Elf64_auxv_t entries[64] = {0};
    fg_read_file(fg_proc_path(subject.pid, 0, "auxv").text, (char *)entries, sizeof entries);
    for (size_t i = 0; i < FG_COUNT(entries); i++) {
        if (entries[i].a_type == AT_PHDR)
            subject.segments = entries[i].a_un.a_val;
        else if (entries[i].a_type == AT_PHNUM)
            subject.segment_count = entries[i].a_un.a_val;
        else if (entries[i].a_type == AT_ENTRY)
            subject.entry = entries[i].a_un.a_val;
    }
    return subject.segments != 0;
}

/* The loader's struct r_debug. */
static uintptr_t find_loaders_state(void)
{
    /* Every linker puts the segment table straight after the file's header. */
    struct fg_object started = {.base = subject.segments - sizeof(Elf64_Ehdr)};
    bool has_loader = false;
    Elf64_Phdr segment;
    for (size_t i = 0; i < subject.segment_count &&
                       fg_peek(&segment, subject.segments + i * sizeof segment, sizeof segment);
         i++) {
        has_loader |= segment.p_type == PT_INTERP;
        if (segment.p_type == PT_PHDR)
            started.base = subject.segments - segment.p_vaddr;
        else if (segment.p_type == PT_DYNAMIC)
            started.dynamic = started.base + segment.p_vaddr;
    }
    if (has_loader)
        return fg_object_dynamic_value(&started, DT_DEBUG);
    subject.segments = 0; /* Started as "ld.so program": they are the loader's own. */
    return fg_object_lookup(&started, "_r_debug", false);
}

static bool find_objects(void)
{
    struct r_debug loader;
    if (!fg_peek(&loader, find_loaders_state(), sizeof loader))
        return false;
    subject.first_object = (uintptr_t)loader.r_map;
    size_t count = 0;
    for (struct fg_object object = {0}; fg_object_next(&object, false); count++) {
        if (count == 0)
            subject.program_dynamic = object.dynamic;
        if (count == MOST_OBJECTS) { /* A damaged list may be a ring. */
            subject.first_object = 0;
            return false;
        }
    }
    return count > 0;
}

static const char *read_shim(void)
{
    for (struct fg_object object = {0}; fg_object_next(&object, false);) {
        const uintptr_t address = fg_object_lookup(&object, "forkguard_python", false);
        if (!address)
            continue;
        subject.shim = object;
        subject.shim_dynamic = object.dynamic;
        fg_object_directory(&object, subject.package_directory, sizeof subject.package_directory);
        if (!fg_python_read_published(address, &subject.python, subject.start_directory))
            return "it runs another release of forkguard";
        break;
    }
    return NULL;
}

static bool keep_if_alive(int thread, void *pid)
{
    struct fg_task task;
    if (!fg_task_read(*(pid_t *)pid, thread, &task) || task.state == 'Z')
        return true;
    subject.pid = thread;
    return false;
}

const char *fg_target_open(pid_t pid)
{
    subject = (struct fg_target){.pid = pid, .memory = -1};
    readers_pid = fg_pid();
    __atomic_store_n(&readers_errno, &errno, __ATOMIC_RELAXED);
    fg_objects_forget_target();
    if (!pid)
        return NULL;

    fg_each_numbered_entry(fg_proc_path(pid, 0, "task").text, keep_if_alive, &pid);
    subject.memory = fg_open(fg_proc_path(subject.pid, 0, "mem").text, O_RDONLY);
    if (subject.memory < 0)
        return errno == EACCES || errno == EPERM ? "its memory may not be read"
                                                 : "its memory could not be opened";
    if (!read_start_vector() || !find_objects())
        return "its libraries could not be listed";
    return read_shim();
}

void fg_target_close(void)
{
    __atomic_store_n(&readers_errno, NULL, __ATOMIC_RELAXED);
    if (subject.memory >= 0)
        fg_close(subject.memory);
    subject.pid = 0;
}
