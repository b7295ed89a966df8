#include "hooks/python_hooks.h"

#include <string.h>

#include "adapters/cuda.h"
#include "base/lock.h"
#include "base/settings.h"
#include "hooks/forking.h"
#include "hooks/torch_cuda.h"
#include "loader/dynamic.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/methods.h"
#include "stalls/watchdog.h"
#include "verdict/assumption.h"

#define OLDEST_MINOR 8
#define FIRST_MINOR_TO_VFORK 10
#define FIRST_MINOR_TO_COUNT_THREADS 12 /* os.fork then warns if the process has other threads. */
#define MAX_ARGUMENTS 32

/* All of these need the GIL, which a method's caller holds. */
static struct {
    void *none;
    void (*clear_error)(void);
    void *(*import)(const char *name);
    void *(*call_method)(void *object, const char *name, const char *format, ...);
    void *(*new_tuple)(ssize_t size);
    ssize_t (*tuple_size)(void *tuple);
    void *(*tuple_item)(void *tuple, ssize_t index);
    int (*set_tuple_item)(void *tuple, ssize_t index, void *item);
    void (*incref)(void *object);
    void (*decref)(void *object);
} api;

static struct {
    void *(*fork)(void *module, void *unused);
    void *(*forkpty)(void *module, void *unused);
    void *(*fork_exec_with_tuple)(void *module, void *arguments);
    void *(*fork_exec_with_array)(void *module, void *const *arguments, ssize_t count);
    void *(*execv)(void *module, void *const *arguments, ssize_t count, void *no_keywords);
    void *(*execve)(void *module, void *const *arguments, ssize_t count, void *keywords);
} real;

static bool is_installed;
static char boot_source[2 * FG_PATH_SIZE + 256];

/* The path is passed as hex, which needs no quoting. The inner exec keeps __main__ clean. */
static void compose_boot_source(void)
{
    struct fg_text text = FG_TEXT(boot_source);
    fg_text_add(&text, "exec('import os\\n__file__ = os.fsdecode(bytes.fromhex(\"");
    for (const char *byte = fg_package_directory(); *byte; byte++)
        fg_text_hex(&text, (unsigned char)*byte, 2);
    fg_text_add(&text,
                "\")) + \"_boot/start_hooks.py\"\\n"
                "try:\\n"
                " with open(__file__, \"rb\") as file: "
                "code = compile(file.read(), \"" FG_OWN_FILE_PREFIX "\" + __file__, \"exec\")\\n"
                "except OSError: code = \"\"\\n"
                "exec(code)', {})");
}

static int boot(void *unused)
{
    (void)unused;
    fg_python.run_string(boot_source, NULL);
    return 0;
}

/* Clears the stopped call's OSError and imports _job/hooks.py. Returns NULL late in shutdown, or
 * without ctypes. The wrapper then repeats the call unannounced, and a refusal is an OSError. */
static void *import_hooks(void)
{
    static bool is_booted;
    api.clear_error();
    if (!is_booted && fg_settings.is_preloaded && fg_python.is_initialized())
        is_booted = boot(NULL) == 0;
    void *hooks = api.import("forkguard._job.hooks");
    if (!hooks)
        api.clear_error();
    return hooks;
}

/* Returns the spawned child's pid, or raises. Steals the reference to hooks. */
static void *finish_in_python(void *hooks, int outcome, void *const *arguments, ssize_t count)
{
    void *tuple = api.new_tuple(count);
    for (ssize_t i = 0; tuple && i < count; i++) {
        api.incref(arguments[i]);
        api.set_tuple_item(tuple, i, arguments[i]);
    }
    const char *names = fg_python_fork_exec_parameters(fg_python.minor);
    void *result = tuple ? api.call_method(hooks, "finish", "isO", outcome, names, tuple) : NULL;
    api.decref(tuple);
    api.decref(hooks);
    return result;
}

static void *call_fork(void *(*function)(void *, void *), void *module)
{
    fg_torch_cuda_hook();
    const bool is_watchdog_paused =
        fg_python.minor >= FIRST_MINOR_TO_COUNT_THREADS && fg_watchdog_pause();
    void *result = function(module, NULL);
    const int outcome = fg_fork_take_outcome();
    if (is_watchdog_paused)
        fg_watchdog_resume();
    if (result || !outcome)
        return result;
    void *hooks = import_hooks();
    return hooks ? finish_in_python(hooks, outcome, NULL, 0) : function(module, NULL);
}

static void *os_fork(void *module, void *unused)
{
    (void)unused;
    return call_fork(real.fork, module);
}

static void *os_forkpty(void *module, void *unused)
{
    (void)unused;
    return call_fork(real.forkpty, module);
}

/* Every os.exec* function ends in execv or execve. */
static void *call_exec(void *(*function)(void *, void *const *, ssize_t, void *), void *module,
                       void *const *arguments, ssize_t count, void *keywords)
{
    fg_fork_announce(FG_PURPOSE_UNKNOWN);
    void *result = function(module, arguments, count, keywords);
    const int outcome = fg_fork_take_outcome();
    if (!outcome)
        return result;
    void *hooks = import_hooks();
    return hooks ? finish_in_python(hooks, outcome, NULL, 0)
                 : function(module, arguments, count, keywords);
}

static void *os_execv(void *module, void *const *arguments, ssize_t count)
{
    return call_exec(real.execv, module, arguments, count, NULL);
}

static void *os_execve(void *module, void *const *arguments, ssize_t count, void *keywords)
{
    return call_exec(real.execve, module, arguments, count, keywords);
}

/* An argument of fork_exec, or None if this version lacks the parameter. NULL if the call does not
 * have one argument for each parameter. */
static void *find_argument(void *const *arguments, ssize_t count, const char *name)
{
    void *found = api.none;
    ssize_t index = 0;
    for (const char *at = fg_python_fork_exec_parameters(fg_python.minor); *at; index++) {
        const size_t length = strcspn(at, ",");
        if (index < count && length == strlen(name) && fg_starts_with(at, name))
            found = arguments[index];
        at += length + (at[length] == ',');
    }
    return index == count ? found : NULL;
}

/* Tells the fork hooks that the next fork starts a subprocess. The real fork_exec is still called
 * first: it validates the arguments, and from 3.10 it usually uses vfork, which is harmless.
 * Returns false if --assume has stopped a fork that only the cluster's older Python would make. */
static bool announce_subprocess(void *const *arguments, ssize_t count)
{
    const void *preexec_fn = find_argument(arguments, count, "preexec_fn");
    if (!preexec_fn || fg_python.has_unknown_fork_exec)
        return true;
    fg_fork_announce(preexec_fn == api.none ? FG_PURPOSE_EXEC : FG_PURPOSE_PREEXEC_FN);
    const int assumed = fg_assumed_python();
    if (!assumed || preexec_fn != api.none)
        return true;
    if (assumed < FIRST_MINOR_TO_VFORK)
        return fg_python.minor < FIRST_MINOR_TO_VFORK || fg_fork_review_assumed();
    if (find_argument(arguments, count, "uid") == api.none &&
        find_argument(arguments, count, "gid") == api.none &&
        find_argument(arguments, count, "extra_groups") == api.none)
        fg_fork_exempt();
    return true;
}

/* fork_exec takes a tuple up to 3.11, and an array from 3.12. */
static void *real_fork_exec(void *module, void *tuple, void *const *arguments, ssize_t count)
{
    return tuple ? real.fork_exec_with_tuple(module, tuple)
                 : real.fork_exec_with_array(module, arguments, count);
}

static void *call_fork_exec(void *module, void *tuple, void *const *arguments, ssize_t count)
{
    void *result = announce_subprocess(arguments, count)
                       ? real_fork_exec(module, tuple, arguments, count)
                       : NULL;
    const int outcome = fg_fork_take_outcome();
    if (result || !outcome)
        return result;
    void *hooks = import_hooks();
    return hooks ? finish_in_python(hooks, outcome, arguments, count)
                 : real_fork_exec(module, tuple, arguments, count);
}

static void *fork_exec_with_tuple(void *module, void *tuple)
{
    void *arguments[MAX_ARGUMENTS];
    ssize_t count = 0;
    for (; count < api.tuple_size(tuple) && count < MAX_ARGUMENTS; count++)
        arguments[count] = api.tuple_item(tuple, count);
    return call_fork_exec(module, tuple, arguments, count);
}

static void *fork_exec_with_array(void *module, void *const *arguments, ssize_t count)
{
    return call_fork_exec(module, NULL, arguments, count);
}

/* A Python newer than the table gets spawning only if its docstring shows the same parameters. */
static bool has_known_parameters(const struct fg_method *fork_exec)
{
    static char docstring[512];
    fg_peek_string(docstring, fork_exec->docstring, sizeof docstring);
    char *end = docstring;
    for (const char *at = docstring; (*end = *at); at++)
        end += *at != ' ' && *at != '\n';
    const char *known = fg_python_fork_exec_parameters(fg_python.minor);
    const char *parameters = docstring + strlen("fork_exec($module,");
    return fg_starts_with(docstring, "fork_exec($module,") && fg_starts_with(parameters, known) &&
           fg_starts_with(parameters + strlen(known), ",/)");
}

static void wrap_method(struct fg_method *method, const char *name)
{
    static const struct {
        const char *name;
        int flags;
        void *wrapper, *real;
    } hooks[] = {
        {"fork", FG_METH_NOARGS, os_fork, &real.fork},
        {"forkpty", FG_METH_NOARGS, os_forkpty, &real.forkpty},
        {"execv", FG_METH_FASTCALL, os_execv, &real.execv},
        {"execve", FG_METH_FASTCALL_KEYWORDS, os_execve, &real.execve},
        {"fork_exec", FG_METH_VARARGS, fork_exec_with_tuple, &real.fork_exec_with_tuple},
        {"fork_exec", FG_METH_FASTCALL, fork_exec_with_array, &real.fork_exec_with_array},
    };
    if (fg_python.minor > fg_python_newest_minor() && strcmp(name, "fork_exec") == 0)
        fg_python.has_unknown_fork_exec = !has_known_parameters(method);
    for (size_t i = 0; i < FG_COUNT(hooks); i++) {
        uintptr_t *saved = hooks[i].real;
        if (*saved || method->flags != hooks[i].flags || strcmp(name, hooks[i].name) != 0)
            continue;
        *saved = method->function;
        __atomic_store_n(&method->function, (uintptr_t)hooks[i].wrapper, __ATOMIC_RELEASE);
    }
}

/* Method tables have no symbol, so the object's data is scanned for them. Python never unloads a
 * module, so the wrappers stay valid. */
static void wrap_methods_of(const struct fg_extent *extent)
{
    const uintptr_t writable =
        extent->relro_end > extent->data_start ? extent->relro_end : extent->data_start;
    for (uintptr_t at = (writable + 7) & ~(uintptr_t)7;
         at + sizeof(struct fg_method) <= extent->data_end; at += 8) {
        struct fg_method *method = (struct fg_method *)at;
        const int flags = method->flags;
        char name[12];
        if ((flags == FG_METH_VARARGS || flags == FG_METH_NOARGS || flags == FG_METH_FASTCALL ||
             flags == FG_METH_FASTCALL_KEYWORDS) &&
            method->function >= extent->start && method->function < extent->data_start &&
            method->name >= extent->start && method->name < extent->data_start &&
            fg_peek_string(name, method->name, sizeof name))
            wrap_method(method, name);
    }
}

static bool find_api(const struct fg_object *python)
{
#define FIND(field, name) (api.field = (void *)fg_object_lookup(python, name, false))
    /* Look up data globally: with a copy relocation, the program's copy is the one in use. */
    return (api.none = (void *)fg_lookup("_Py_NoneStruct", false)) &&
           FIND(clear_error, "PyErr_Clear") && FIND(import, "PyImport_ImportModule") &&
           FIND(call_method, "PyObject_CallMethod") && FIND(new_tuple, "PyTuple_New") &&
           FIND(tuple_size, "PyTuple_Size") && FIND(tuple_item, "PyTuple_GetItem") &&
           FIND(set_tuple_item, "PyTuple_SetItem") && FIND(incref, "Py_IncRef") &&
           FIND(decref, "Py_DecRef");
#undef FIND
}

static bool is_usable_python(void)
{
    return fg_settings.is_enabled && fg_python.minor >= OLDEST_MINOR && fg_python.run_string;
}

void fg_python_hooks_attach(const struct fg_object *object, const char *path)
{
    struct fg_extent extent;
    if (is_installed && fg_starts_with(fg_basename(path), "_posixsubprocess") &&
        fg_object_extent(object, &extent))
        wrap_methods_of(&extent);
}

void fg_python_hooks_install(void)
{
    struct fg_extent python;
    /* If frames cannot be read, only the wrappers can tell a subprocess call from os.fork. */
    const bool is_needed =
        !fg_python.layout || fg_settings.profile_name || fg_cuda_is_loaded() ||
        (fg_settings.mode != FG_MODE_LOG && fg_settings.mode != FG_MODE_ABORT) ||
        (fg_settings.is_watched && fg_python.minor >= FIRST_MINOR_TO_COUNT_THREADS);
    if (is_installed || !is_needed || !is_usable_python() ||
        !fg_object_at(fg_python.start, &python) || !find_api(&python.object))
        return;
    is_installed = true;
    compose_boot_source();
    wrap_methods_of(&python);
    for (struct fg_object object = {0}; fg_object_next(&object, false);)
        fg_python_hooks_attach(&object, fg_object_name(&object));
}

bool fg_python_needs_early_boot(void)
{
    return fg_settings.stall_after_ms || fg_settings.profile_name ||
           fg_env_equals("FORKGUARD_WORKERS", "server");
}

void fg_python_hooks_request(void)
{
    static bool is_requested;
    if (is_requested || !fg_python_needs_early_boot() || !fg_settings.is_preloaded ||
        !is_usable_python() || !fg_python.add_pending_call || !fg_python.is_initialized())
        return;
    is_requested = true;

    const struct fg_held held = fg_lock();
    if (!boot_source[0])
        compose_boot_source();
    fg_unlock(&held);
    fg_python.add_pending_call(boot, NULL);
}
