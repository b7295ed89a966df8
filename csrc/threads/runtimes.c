#include "threads/runtimes.h"

#include <string.h>

#include "base/text.h"
#include "loader/dynamic.h"

#define EACH_RUNTIME(runtime)                                                                      \
    for (const struct fg_runtime *runtime = fg_runtimes; runtime->name; runtime++)

bool fg_path_matches(const char *path, uint32_t parts)
{
    const char *list = fg_wording + parts;
    for (char part[64]; fg_next_word(&list, part, sizeof part);) {
        if (strstr(path, part))
            return true;
    }
    return false;
}

const struct fg_runtime *fg_runtime_named(const char *name)
{
    EACH_RUNTIME(runtime)
    {
        if (strcmp(fg_wording + runtime->name, name) == 0)
            return runtime;
    }
    return NULL;
}

const struct fg_runtime *fg_runtime_of_thread_name(const char *name)
{
    EACH_RUNTIME(runtime)
    {
        if (runtime->thread_name && strcmp(fg_wording + runtime->thread_name, name) == 0)
            return runtime;
    }
    return NULL;
}

const struct fg_runtime *fg_runtime_of_python_file(const char *file)
{
    EACH_RUNTIME(runtime)
    {
        if (fg_path_matches(file, runtime->starts_in))
            return runtime;
    }
    return NULL;
}

const struct fg_runtime *fg_runtime_of_library(const struct fg_object *library)
{
    static char path[FG_PATH_SIZE];
    fg_object_path(library, path, sizeof path);
    EACH_RUNTIME(runtime)
    {
        if (fg_path_matches(path, runtime->libraries) ||
            (runtime->symbol && fg_object_lookup(library, fg_wording + runtime->symbol, false)))
            return runtime;
    }
    return NULL;
}
