#include "stacks/python/authorship.h"

#include <string.h>

#include "loader/target_process.h"

/* Packages that start processes, or run other people's code, for their callers. */
static const char frameworks[] =
    "_pytest absl accelerate anyio billiard click cloudpickle coverage cpuinfo cupy dask datasets"
    " debugpy decorator deepspeed dill distributed eventlet execnet fire forkguard gevent git"
    " horovod hydra ipykernel ipykernel_launcher IPython jax joblib jupyter_client keras lightning"
    " lightning_fabric loky matplotlib mlflow mpi4py multiprocess mxnet nest_asyncio numba numpy"
    " pandas pathos pebble pexpect pkg_resources pluggy psutil ptyprocess pytest pytorch_lightning"
    " ray scipy setuptools sh six sklearn tensorboard tensorflow tf_keras torch torchdata"
    " torchvision tornado tqdm traitlets transformers triton typer wandb wrapt xdist ";

static const char *after_last(const char *file, const char *marker)
{
    const char *end = NULL;
    for (const char *at = strstr(file, marker); at; at = strstr(at + 1, marker))
        end = at + strlen(marker);
    return end;
}

/* Finds "/lib/python3.11/" and its kin. */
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

/* A framework's test_*.py outside its tests is a helper, such as torch/_dynamo/test_case.py. */
static bool is_test(const char *installed_path, bool is_of_framework)
{
    const char *name = fg_basename(installed_path);
    return fg_starts_with(installed_path, "tests/") || strstr(installed_path, "/tests/") ||
           fg_ends_with(name, "_test.py") || strcmp(name, "conftest.py") == 0 ||
           strcmp(name, "tests.py") == 0 || (fg_starts_with(name, "test_") && !is_of_framework);
}

static struct fg_authorship by(enum fg_author author, const char *package)
{
    return (struct fg_authorship){author, package, strcspn(package, "/.>"), 0};
}

struct fg_authorship fg_path_authorship(const char *file)
{
    if (fg_starts_with(file, "<frozen "))
        return by(FG_BY_PYTHON, file + strlen("<frozen "));
    if (strcmp(file, "<dynamic-code>") == 0) /* cloudpickle's name for a function that it sent */
        return by(FG_BY_PACKAGE, "");
    if (file[0] == '<') {
        const bool is_typed = fg_starts_with(file, "<stdin") || fg_starts_with(file, "<console") ||
                              fg_starts_with(file, "<ipython-input") ||
                              fg_starts_with(file, "<python-input");
        return by(is_typed ? FG_BY_USER : FG_BY_PYTHON, "");
    }
    if (fg_starts_with(file, fg_package_directory()))
        return by(FG_BY_FORKGUARD, "");

    const char *library = find_library_directory(file);
    const char *package = after_last(file, "/site-packages/");
    if (!package)
        package = after_last(file, "/dist-packages/");
    if (package) {
        struct fg_authorship authorship = by(FG_BY_PACKAGE, package);
        const bool is_of_framework = fg_is_among(frameworks, package, authorship.package_length);
        if (is_test(package, is_of_framework))
            authorship.author = FG_BY_USER;
        else if (is_of_framework)
            authorship.author = FG_BY_FRAMEWORK;
        authorship.prefix_length = library ? (size_t)(library - file) : 0;
        return authorship;
    }
    const char *module = library ? strchr(strstr(library, "/python3") + 1, '/') : NULL;
    if (module)
        return by(FG_BY_PYTHON, module + 1);

    /* Images often run a PyTorch that was built in place. */
    const char *torch = strstr(file, "/torch/utils/data/");
    return torch ? by(FG_BY_FRAMEWORK, torch + 1) : by(FG_BY_USER, "");
}

const char *fg_package_directory(void)
{
    static const char nowhere[] = "/nonexistent/";
    static char directory[FG_PATH_SIZE];
    const struct fg_target *other = fg_other_process();
    if (other)
        return other->package_directory[0] ? other->package_directory : nowhere;
    for (struct fg_object object = {0}; !directory[0] && fg_object_next(&object, false);) {
        if (fg_object_is_shim(&object))
            fg_object_directory(&object, directory, sizeof directory);
    }
    return directory[0] ? directory : nowhere;
}
