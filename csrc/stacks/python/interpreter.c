#include "stacks/python/interpreter.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/text.h"
#include "loader/dynamic.h"
#include "loader/target_process.h"

struct fg_python fg_python;
static char start_directory[FG_PATH_SIZE], package_directory[FG_PATH_SIZE];

/* The same three for another process, while it is the target. */
static struct {
    struct fg_python python;
    char start_directory[FG_PATH_SIZE], package_directory[FG_PATH_SIZE];
} other;

/* Raise the first number with any change to struct fg_python or struct published. */
#define PUBLISHED_VERSION (2 << 16 | sizeof(struct fg_python))

/* Exported so that the shim in another process can read this one's Python stacks. */
FG_EXPORT const struct published {
    uint64_t version;
    const struct fg_python *python;
    const char *start_directory;
} forkguard_python = {PUBLISHED_VERSION, &fg_python, start_directory};

const char *fg_python_open_target(pid_t pid)
{
    const char *obstacle = fg_target_open(pid);
    const struct fg_target *target = fg_other_process();
    if (!target)
        return obstacle;
    memset(&other, 0, sizeof other);
    if (!target->shim.dynamic)
        return obstacle;

    struct published published;
    struct fg_python theirs;
    const uintptr_t address = fg_object_lookup(&target->shim, "forkguard_python", false);
    if (!fg_peek(&published, address, sizeof published) || published.version != PUBLISHED_VERSION ||
        !fg_peek(&theirs, (uintptr_t)published.python, sizeof theirs))
        return "it runs another release of forkguard";
    fg_peek_string(other.start_directory, (uintptr_t)published.start_directory, FG_PATH_SIZE);
    other.python = theirs;
    other.python.layout = fg_python_layout_of(theirs.minor, theirs.is_free_threaded);
    return NULL;
}

const struct fg_python *fg_target_python(void)
{
    return fg_other_process() ? &other.python : &fg_python;
}

static bool read_version(struct fg_python *python, const char *banner)
{
    if (!fg_starts_with(banner, "3."))
        return false;
    struct fg_text version = FG_TEXT(python->version);
    fg_text_add_bytes(&version, banner, strcspn(banner, " "));
    python->minor = (int)fg_parse_number(banner + 2, NULL);
    python->is_free_threaded = strstr(banner, "free-threading") != NULL;
    python->layout = fg_python_layout_of(python->minor, python->is_free_threaded);
    return true;
}

void fg_python_note_loaded(const struct fg_object *object)
{
    struct fg_dynamic dynamic;
    struct fg_extent extent;
    if (fg_python.start || !fg_dynamic_read(object, true, &dynamic))
        return;
#define FIND(name) ((void *)fg_dynamic_lookup(&dynamic, name))
    const char *(*get_version)(void) = FIND("Py_GetVersion");
    if (!get_version || !fg_object_extent(object, &extent))
        return;

    /* Look up data globally: with a copy relocation, the program's copy is the one in use. */
    struct fg_python python = {
        .start = extent.start,
        .end = extent.end,
        .code_type = fg_lookup("PyCode_Type", true),
        .string_type = fg_lookup("PyUnicode_Type", true),
        .runtime = (uintptr_t)FIND("_PyRuntime"),
        .is_initialized = FIND("Py_IsInitialized"),
        .this_thread = FIND("PyGILState_GetThisThreadState"),
        .main_interpreter = FIND("PyInterpreterState_Main"),
        .first_thread = FIND("PyInterpreterState_ThreadHead"),
        .add_pending_call = FIND("Py_AddPendingCall"),
        .run_string = FIND("PyRun_SimpleStringFlags"),
    };
    if (!python.main_interpreter)
        python.main_interpreter = FIND("PyInterpreterState_Head");
#undef FIND
    if (!python.is_initialized || !python.this_thread || !python.main_interpreter ||
        !python.first_thread || !read_version(&python, get_version()))
        return;

    if (syscall(SYS_getcwd, start_directory, sizeof start_directory) < 0)
        start_directory[0] = '\0';
    fg_python = python;
}

void fg_python_forget(void)
{
    fg_python = (struct fg_python){0};
}

static bool contains(const char *directory, const char *name)
{
    static char path[FG_PATH_SIZE];
    FG_FORMAT(path, "%s/%s", directory, name);
    return fg_exists(path);
}

void fg_python_check_start_directory(const char *relative_name)
{
    static bool is_checked;
    if (fg_other_process())
        return;
    /* If the job changed directory before install(), PWD still names the original one. */
    const char *pwd = is_checked ? NULL : fg_getenv("PWD");
    is_checked = true;
    if (pwd && !contains(start_directory, relative_name) && contains(pwd, relative_name))
        fg_copy(start_directory, sizeof start_directory, pwd);
}

const char *fg_python_start_directory(void)
{
    return fg_other_process() ? other.start_directory : start_directory;
}

const char *fg_package_directory(void)
{
    char *directory = fg_other_process() ? other.package_directory : package_directory;
    for (struct fg_object object = {0}; !directory[0] && fg_object_next(&object, false);) {
        if (fg_object_is_shim(&object))
            fg_object_directory(&object, directory, FG_PATH_SIZE);
    }
    return directory[0] ? directory : "/nonexistent/";
}

void fg_python_rebind(const char *name, void *wrapper, void **real)
{
    struct fg_extent python;
    const uintptr_t slot = fg_is_memory_trusted() && fg_object_at(fg_python.start, &python)
                               ? fg_object_import_slot(&python.object, name)
                               : 0;
    *real = slot ? (void *)fg_lookup(name, false) : NULL;
    if (*real)
        fg_object_overwrite(&python.object, slot, (uintptr_t)wrapper);
}
