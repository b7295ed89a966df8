#include "hooks/python_path.h"

#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "base/text.h"
#include "hooks/lifecycle.h"
#include "hooks/python_hooks.h"
#include "loader/dynamic.h"
#include "stacks/python/interpreter.h"

static const char *package_directory;

static char *getenv_for_python(const char *name)
{
    char *original = getenv(name);
    if (strcmp(name, "PYTHONPATH") != 0)
        return original;

    /* Never unmapped: Python asks once, and the caller of getenv may keep the pointer. */
    const size_t size = 3 * FG_PATH_SIZE + (original ? strlen(original) : 0);
    char *value = fg_map(size);
    if (!value)
        return original;
    struct fg_text text = fg_text_over(value, size);
    if (fg_settings.is_enabled && fg_python_needs_early_boot())
        fg_text_format(&text, "%s_boot/startup:", package_directory);
    fg_text_format(&text, "%s_boot/importable", package_directory);
    if (original && original[0])
        fg_text_format(&text, ":%s", original);
    return value;
}

void fg_python_path_attach(const struct fg_object *object)
{
    if (!fg_settings.is_preloaded || !fg_object_lookup(object, "Py_GetVersion", true))
        return;
    const uintptr_t slot = fg_object_import_slot(object, "getenv");
    package_directory = fg_package_directory();
    if (slot)
        fg_object_overwrite(object, slot, (uintptr_t)getenv_for_python);
}

/* This runs even under FORKGUARD_DISABLE, which must not break a job's `import forkguard`. */
static __attribute__((constructor)) void patch_loaded_python(void)
{
    fg_start();
    if (fg_is_watching() && !fg_python.start)
        return;
    FG_SCOPED const struct fg_held held = fg_lock();
    for (struct fg_object object = {0}; fg_object_next(&object, true);)
        fg_python_path_attach(&object);
}
