#include "hooks/python_hooks.h"

#include <string.h>

#include "base/lock.h"
#include "base/settings.h"
#include "hooks/forking.h"
#include "loader/dynamic.h"
#include "stacks/python/authorship.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/stack.h"
#include "stalls/watchdog.h"
#include "verdict/assumption.h"

#define OLDEST_MINOR 8
#define FIRST_MINOR_TO_VFORK 10
#define FEWEST_ARGUMENTS 17 /* of fork_exec */
#define FIRST_MINOR_TO_COUNT_THREADS 12

/* PyMethodDef and its flags, from the stable ABI. */
struct method {
    uintptr_t name, function;
    int flags;
    uintptr_t documentation;
};
enum {
    TAKES_TUPLE = 0x1,
    TAKES_NOTHING = 0x4,
    TAKES_ARRAY = 0x80,
    TAKES_KEYWORDS_TOO = 0x82
};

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
    void (*keep)(void *object);
    void (*release)(void *object);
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

/* The path goes as hex, which needs no quoting, and the inner exec keeps __main__ clean. */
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

/* Drops the OSError of the stopped fork. NULL late in a shutdown, or in a Python without ctypes. */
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

/* Takes over the reference to the arguments. */
static void *finish_in_python(void *hooks, int outcome, void *arguments)
{
    void *result = arguments ? api.call_method(hooks, "finish", "iO", outcome, arguments) : NULL;
    api.release(arguments);
    api.release(hooks);
    return result;
}

/* Without our Python, each wrapper calls again with no announcement, and a refusal is an OSError.
 */

static void *bare_fork(void *(*function)(void *, void *), void *module)
{
    const bool is_aside =
        fg_python.minor >= FIRST_MINOR_TO_COUNT_THREADS && fg_watchdog_step_aside();
    void *result = function(module, NULL);
    const int outcome = fg_fork_take_outcome();
    if (is_aside)
        fg_watchdog_come_back();
    if (result || !outcome)
        return result;
    void *hooks = import_hooks();
    return hooks ? finish_in_python(hooks, outcome, api.new_tuple(0)) : function(module, NULL);
}

static void *os_fork(void *module, void *unused)
{
    (void)unused;
    return bare_fork(real.fork, module);
}

static void *os_forkpty(void *module, void *unused)
{
    (void)unused;
    return bare_fork(real.forkpty, module);
}

/* Every os.exec* ends in one of these two. */
static void *bare_exec(void *(*function)(void *, void *const *, ssize_t, void *), void *module,
                       void *const *arguments, ssize_t count, void *keywords)
{
    fg_fork_announce(FG_PURPOSE_UNTOLD);
    void *result = function(module, arguments, count, keywords);
    const int outcome = fg_fork_take_outcome();
    if (!outcome)
        return result;
    void *hooks = import_hooks();
    return hooks ? finish_in_python(hooks, outcome, api.new_tuple(0))
                 : function(module, arguments, count, keywords);
}

static void *os_execv(void *module, void *const *arguments, ssize_t count)
{
    return bare_exec(real.execv, module, arguments, count, NULL);
}

static void *os_execve(void *module, void *const *arguments, ssize_t count, void *keywords)
{
    return bare_exec(real.execve, module, arguments, count, keywords);
}

/* The last argument, except from 3.11 to 3.13; see forkguard/_job/spawn.py. */
static ssize_t preexec_fn_index(ssize_t count)
{
    return count == 23 ? count - 2 : count - 1;
}

/* The real function goes first. It checks the arguments, and only it knows whether it forks: from
 * 3.10 it usually does not. False if an assumed fork has been stopped already. */
static bool announce_exec(void *preexec_fn, bool changes_user)
{
    const bool is_plain = preexec_fn == api.none;
    fg_fork_announce(is_plain ? FG_PURPOSE_EXEC : FG_PURPOSE_PREEXEC_FN);
    const int assumed = fg_assumed_python();
    if (assumed >= FIRST_MINOR_TO_VFORK && is_plain && !changes_user)
        fg_fork_exempt();
    const bool only_cluster_forks =
        assumed && assumed < FIRST_MINOR_TO_VFORK && fg_python.minor >= FIRST_MINOR_TO_VFORK;
    return !(only_cluster_forks && is_plain) || fg_fork_foresee();
}

/* From 3.9 the group, the other groups, the user and the umask come before preexec_fn. */
static bool changes_user(void *const *arguments, ssize_t count)
{
    bool is_changed = false;
    for (ssize_t back = 2; fg_python.minor >= 9 && back <= 4; back++)
        is_changed |= arguments[preexec_fn_index(count) - back] != api.none;
    return is_changed;
}

static bool announce_call(void *const *arguments, ssize_t count)
{
    return count < FEWEST_ARGUMENTS || fg_python.has_unknown_fork_exec ||
           announce_exec(arguments[preexec_fn_index(count)], changes_user(arguments, count));
}

static void *fork_exec_with_tuple(void *module, void *arguments)
{
    const ssize_t count = api.tuple_size(arguments);
    void *items[32];
    for (ssize_t i = 0; i < count && i < (ssize_t)FG_COUNT(items); i++)
        items[i] = api.tuple_item(arguments, i);
    const bool may_go = count > (ssize_t)FG_COUNT(items) || announce_call(items, count);
    void *result = may_go ? real.fork_exec_with_tuple(module, arguments) : NULL;
    const int outcome = fg_fork_take_outcome();
    if (result || !outcome)
        return result;
    void *hooks = import_hooks();
    if (!hooks)
        return real.fork_exec_with_tuple(module, arguments);
    api.keep(arguments);
    return finish_in_python(hooks, outcome, arguments);
}

static void *fork_exec_with_array(void *module, void *const *arguments, ssize_t count)
{
    void *result = announce_call(arguments, count)
                       ? real.fork_exec_with_array(module, arguments, count)
                       : NULL;
    const int outcome = fg_fork_take_outcome();
    if (result || !outcome)
        return result;
    void *hooks = import_hooks();
    if (!hooks)
        return real.fork_exec_with_array(module, arguments, count);
    void *tuple = api.new_tuple(count);
    for (ssize_t i = 0; tuple && i < count; i++) {
        api.keep(arguments[i]);
        api.set_tuple_item(tuple, i, arguments[i]);
    }
    return finish_in_python(hooks, outcome, tuple);
}

/* A release that we do not know is spawned for only if it documents the newest parameters that we
 * do. */
static bool has_known_parameters(const struct method *fork_exec)
{
    static const char known[] =
        "fork_exec($module,args,executable_list,close_fds,pass_fds,cwd,env,p2cread,p2cwrite,"
        "c2pread,c2pwrite,errread,errwrite,errpipe_read,errpipe_write,restore_signals,call_setsid,"
        "pgid_to_set,gid,extra_groups,uid,child_umask,preexec_fn,/)";
    static char documented[2 * sizeof known];
    fg_peek_string(documented, fork_exec->documentation, sizeof documented);
    const char *at = documented;
    for (const char *wanted = known; *wanted; wanted++, at++) {
        at += strspn(at, " \n");
        if (*at != *wanted)
            return false;
    }
    return true;
}

static void wrap_method(struct method *method, const char *name)
{
    static const struct {
        const char *name;
        int flags;
        void *wrapper, *real;
    } hooks[] = {
        {"fork", TAKES_NOTHING, os_fork, &real.fork},
        {"forkpty", TAKES_NOTHING, os_forkpty, &real.forkpty},
        {"execv", TAKES_ARRAY, os_execv, &real.execv},
        {"execve", TAKES_KEYWORDS_TOO, os_execve, &real.execve},
        {"fork_exec", TAKES_TUPLE, fork_exec_with_tuple, &real.fork_exec_with_tuple},
        {"fork_exec", TAKES_ARRAY, fork_exec_with_array, &real.fork_exec_with_array},
    };
    if (fg_python.minor > FG_PY_NEWEST_MINOR && strcmp(name, "fork_exec") == 0)
        fg_python.has_unknown_fork_exec = !has_known_parameters(method);
    for (size_t i = 0; i < FG_COUNT(hooks); i++) {
        uintptr_t *kept = hooks[i].real;
        if (*kept || method->flags != hooks[i].flags || strcmp(name, hooks[i].name) != 0)
            continue;
        *kept = method->function;
        __atomic_store_n(&method->function, (uintptr_t)hooks[i].wrapper, __ATOMIC_RELEASE);
    }
}

/* The tables have no symbol, so they are found by their shape. Python never unloads a module. */
static void wrap_methods_of(const struct fg_extent *extent)
{
    const uintptr_t writable =
        extent->relro_end > extent->data_start ? extent->relro_end : extent->data_start;
    for (uintptr_t at = (writable + 7) & ~(uintptr_t)7;
         at + sizeof(struct method) <= extent->data_end; at += 8) {
        struct method *method = (struct method *)at;
        const int flags = method->flags;
        char name[12];
        if ((flags == TAKES_TUPLE || flags == TAKES_NOTHING || flags == TAKES_ARRAY ||
             flags == TAKES_KEYWORDS_TOO) &&
            method->function >= extent->start && method->function < extent->data_start &&
            method->name >= extent->start && method->name < extent->data_start &&
            fg_peek_string(name, method->name, sizeof name))
            wrap_method(method, name);
    }
}

static bool find_api(const struct fg_object *python)
{
#define FIND(field, name) (api.field = (void *)fg_object_lookup(python, name, false))
    /* A program may hold its own copy of a library's data, and that copy is the live one. */
    return (api.none = (void *)fg_lookup("_Py_NoneStruct", false)) &&
           FIND(clear_error, "PyErr_Clear") && FIND(import, "PyImport_ImportModule") &&
           FIND(call_method, "PyObject_CallMethod") && FIND(new_tuple, "PyTuple_New") &&
           FIND(tuple_size, "PyTuple_Size") && FIND(tuple_item, "PyTuple_GetItem") &&
           FIND(set_tuple_item, "PyTuple_SetItem") && FIND(keep, "Py_IncRef") &&
           FIND(release, "Py_DecRef");
#undef FIND
}

static bool is_usable_python(void)
{
    return fg_settings.is_enabled && fg_python.minor >= OLDEST_MINOR && fg_python.run_string;
}

void fg_python_hooks_consider(const struct fg_object *object, const char *path)
{
    struct fg_extent extent;
    if (is_installed && fg_starts_with(fg_basename(path), "_posixsubprocess") &&
        fg_object_extent(object, &extent))
        wrap_methods_of(&extent);
}

void fg_python_hooks_install(void)
{
    struct fg_extent python;
    /* Without frames, only the wrappers can tell a subprocess call from a bare fork. */
    const bool is_needed =
        !fg_python.layout || fg_assumed_python() ||
        (fg_settings.mode != FG_MODE_LOG && fg_settings.mode != FG_MODE_ABORT) ||
        (fg_settings.is_watched && fg_python.minor >= FIRST_MINOR_TO_COUNT_THREADS);
    if (is_installed || !is_needed || !is_usable_python() ||
        !fg_object_at(fg_python.start, &python) || !find_api(&python.object))
        return;
    is_installed = true;
    compose_boot_source();
    wrap_methods_of(&python);
    for (struct fg_object object = {0}; fg_object_next(&object, false);)
        fg_python_hooks_consider(&object, fg_object_name(&object));
}

bool fg_python_hooks_are_wanted(void)
{
    const char *workers = fg_getenv("FORKGUARD_WORKERS");
    return fg_settings.stall_after_ms || fg_assumption_name() ||
           (workers && strcmp(workers, "server") == 0);
}

void fg_python_hooks_request(void)
{
    static bool is_requested;
    if (is_requested || !fg_python_hooks_are_wanted() || !fg_settings.is_preloaded ||
        !is_usable_python() || !fg_python.add_pending_call || !fg_python.is_initialized())
        return;
    is_requested = true;

    const struct fg_held held = fg_lock();
    if (!boot_source[0])
        compose_boot_source();
    fg_unlock(held);
    fg_python.add_pending_call(boot, NULL);
}

void fg_python_raise_on_return(const char *class_name)
{
#define FIND(name) ((void *)fg_lookup(name, false))
    int (*take_gil)(void) = FIND("PyGILState_Ensure");
    void (*release_gil)(int state) = FIND("PyGILState_Release");
    unsigned long (*own_id)(void) = FIND("PyThread_get_thread_ident");
    void *(*new_class)(const char *name, void *base, void *members) = FIND("PyErr_NewException");
    int (*raise_in)(unsigned long thread, void *class) = FIND("PyThreadState_SetAsyncExc");
    void *const *value_error = FIND("PyExc_ValueError");
#undef FIND
    if (!fg_python_own_thread() || !take_gil || !release_gil || !own_id || !new_class ||
        !raise_in || !value_error)
        return;
    const int state = take_gil();
    raise_in(own_id(), new_class(class_name, *value_error, NULL));
    release_gil(state);
}
