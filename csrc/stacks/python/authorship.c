#include "stacks/python/authorship.h"

#include <string.h>

#include "catalogue.h"
#include "stacks/python/interpreter.h"

static const char *after_last(const char *file, const char *marker)
{
    const char *end = NULL;
    for (const char *at = strstr(file, marker); at; at = strstr(at + 1, marker))
        end = at + strlen(marker);
    return end;
}

/* Finds "/lib/python3.11/", "/lib64/python3.13t/" or "/lib/python311.zip/". */
static const char *find_library_directory(const char *file)
{
    for (const char *at = strstr(file, "/lib"); at; at = strstr(at + 1, "/lib")) {
        if (!fg_starts_with(at, "/lib/python3") && !fg_starts_with(at, "/lib64/python3"))
            continue;
        const char *rest = strchr(at, '3');
        rest += strspn(rest, "0123456789.t");
        if (rest[0] == '/' || fg_starts_with(rest, "zip/"))
            return at;
    }
    return NULL;
}

/* An installed test counts as the user's code. But a framework's test_*.py outside a tests
 * directory is a helper, such as torch/_dynamo/test_case.py. */
static bool is_test(const char *installed_path, bool in_framework)
{
    const char *name = fg_basename(installed_path);
    return fg_starts_with(installed_path, "tests/") || strstr(installed_path, "/tests/") ||
           fg_ends_with(name, "_test.py") || strcmp(name, "conftest.py") == 0 ||
           strcmp(name, "tests.py") == 0 || (fg_starts_with(name, "test_") && !in_framework);
}

static struct fg_authorship authored_by(enum fg_author author, const char *package)
{
    return (struct fg_authorship){author, package, strcspn(package, "/.>"), 0};
}

struct fg_authorship fg_path_authorship(const char *file)
{
    if (fg_starts_with(file, "<frozen "))
        return authored_by(FG_BY_PYTHON, file + strlen("<frozen "));
    if (strcmp(file, "<dynamic-code>") == 0) /* a function that cloudpickle sent */
        return authored_by(FG_BY_PACKAGE, "");
    if (file[0] == '<') {
        const bool is_interactive =
            fg_starts_with(file, "<stdin") || fg_starts_with(file, "<console") ||
            fg_starts_with(file, "<ipython-input") || fg_starts_with(file, "<python-input");
        return authored_by(is_interactive ? FG_BY_USER : FG_BY_PYTHON, "");
    }
    if (fg_starts_with(file, fg_package_directory()))
        return authored_by(FG_BY_FORKGUARD, "");

    const char *library = find_library_directory(file);
    const char *package = after_last(file, "/site-packages/");
    if (!package)
        package = after_last(file, "/dist-packages/");
    if (package) {
        struct fg_authorship authorship = authored_by(FG_BY_PACKAGE, package);
        const bool in_framework = fg_is_among(fg_frameworks, package, authorship.package_length);
        if (is_test(package, in_framework))
            authorship.author = FG_BY_USER;
        else if (in_framework)
            authorship.author = FG_BY_FRAMEWORK;
        authorship.prefix_length = library ? (size_t)(library - file) : 0;
        return authorship;
    }
    const char *module = library ? strchr(strstr(library, "/python3") + 1, '/') : NULL;
    if (module)
        return authored_by(FG_BY_PYTHON, module + 1);

    /* Container images often run PyTorch from its source tree. */
    const char *torch = strstr(file, "/torch/utils/data/");
    return torch ? authored_by(FG_BY_FRAMEWORK, torch + 1) : authored_by(FG_BY_USER, "");
}
