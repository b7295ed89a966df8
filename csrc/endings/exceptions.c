#include "endings/exceptions.h"

#include <string.h>

#include "base/peek.h"
#include "base/process.h"
#include "base/settings.h"
#include "catalogue.h"
#include "loader/dynamic.h"
#include "output/enter.h"
#include "output/records.h"
#include "stacks/python/authorship.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/methods.h"
#include "stacks/python/source_line.h"
#include "stacks/python/stack.h"

#define LONGEST_CHAIN 4
#define MOST_RECORDS 64 /* A job may catch SystemExit in a loop. */
#define LONGEST_MESSAGE 400

typedef void *fast_function(void *module, void *const *arguments, ssize_t count);

static struct fg_extent python;
static fast_function *real_excepthook, *real_exit;
static bool is_watching, has_chosen_to_exit;
static const void *last_recorded; /* only compared */

/* All of these need the GIL. */
static struct {
    void *none;
    void *(*sys_attribute)(const char *name);
    void *(*attribute)(void *object, const char *name);
    void *(*to_str)(void *object);
    void *(*encode)(void *str);
    const char *(*bytes)(void *bytes);
    long (*to_number)(void *object);
    int (*is_true)(void *object);
    void (*handled)(void **type, void **value, void **traceback);
    void (*fetch_error)(void **type, void **value, void **traceback);
    void (*restore_error)(void *type, void *value, void *traceback);
    void (*clear_error)(void);
    void (*decref)(void *object);
} api;

#define FIND(field, name) (api.field = (void *)fg_object_lookup(&python.object, name, true))

/* Not at start-up, which should pay for nothing that only a failure needs. */
static bool find_api(void)
{
    return api.decref ||
           ((api.none = (void *)fg_lookup("_Py_NoneStruct", false)) &&
            FIND(attribute, "PyObject_GetAttrString") && FIND(to_str, "PyObject_Str") &&
            FIND(encode, "PyUnicode_EncodeFSDefault") && FIND(bytes, "PyBytes_AsString") &&
            FIND(to_number, "PyLong_AsLong") && FIND(is_true, "PyObject_IsTrue") &&
            FIND(handled, "PyErr_GetExcInfo") && FIND(fetch_error, "PyErr_Fetch") &&
            FIND(restore_error, "PyErr_Restore") && FIND(clear_error, "PyErr_Clear") &&
            FIND(decref, "Py_DecRef"));
}

static void release(void *const *reference)
{
    api.decref(*reference);
}

/* On the declaration of a new reference or NULL, this releases it at the end of the block. */
#define OWNED __attribute__((cleanup(release)))

/* A new reference. NULL stands for None, and for any error. */
static void *get(void *object, const char *name)
{
    void *value = object ? api.attribute(object, name) : NULL;
    api.clear_error();
    if (value != api.none)
        return value;
    api.decref(value);
    return NULL;
}

/* A message may hold a secret, so it is kept only from a library's known phrase on. */
static const char *from_known_phrase(const char *message)
{
    const char *first = NULL;
    for (const char *phrase = fg_exception_phrases; *phrase; phrase += strlen(phrase) + 1) {
        const char *found = strstr(message, phrase);
        first = found && (!first || found < first) ? found : first;
    }
    return first ?: "";
}

static void copy_str(char *buffer, size_t size, void *str, bool is_message)
{
    OWNED void *const encoded = str ? api.encode(str) : NULL;
    const char *text = encoded ? api.bytes(encoded) : "";
    fg_copy(buffer, size, is_message ? from_known_phrase(text) : text);
    api.clear_error();
}

static void copy_attribute(char *buffer, size_t size, void *object, const char *name)
{
    OWNED void *const value = get(object, name);
    copy_str(buffer, size, value, false);
}

static void read_frame(void *traceback, struct fg_frame *into)
{
    OWNED void *const frame = get(traceback, "tb_frame");
    OWNED void *const code = get(frame, "f_code");
    OWNED void *const line = get(traceback, "tb_lineno");
    into->line = line ? (int)api.to_number(line) : 0;
    api.clear_error();
    copy_attribute(into->file, sizeof into->file, code, "co_filename");
    copy_attribute(into->function, sizeof into->function, code, "co_name");
}

/* "where" is the innermost frame of the user's, or else of a package that is not a framework. */
static void read_frames(void *error, struct fg_frame *where, struct fg_frame *innermost)
{
    enum fg_author best = FG_BY_PACKAGE;
    where->file[0] = innermost->file[0] = '\0';
    for (void *next = get(error, "__traceback__"); next;) {
        OWNED void *const traceback = next;
        next = get(traceback, "tb_next");
        read_frame(traceback, innermost);
        const enum fg_author author = fg_path_authorship(innermost->file).author;
        if (author <= best) {
            best = author;
            fg_frame_copy(where, innermost);
        }
    }
}

/* The earliest of a chain comes first: a later one may only be the job's attempt to clean up. */
static void record_chain(void *error, int depth)
{
    /* Only the main thread gets here, but the job's __str__ must not run under the lock. */
    static struct fg_frame where, innermost;
    static char type[FG_NAME_SIZE], message[LONGEST_MESSAGE], source[120];
    static unsigned count;
    OWNED void *const earlier = get(error, "__cause__") ?: get(error, "__context__");
    if (earlier && depth + 1 < LONGEST_CHAIN)
        record_chain(earlier, depth + 1);
    OWNED void *const class = get(error, "__class__");
    copy_attribute(type, sizeof type, class, "__name__");
    if (strcmp(type, "SystemExit") == 0 || count++ >= MOST_RECORDS)
        return;
    OWNED void *const text = api.to_str(error);
    copy_str(message, sizeof message, text, true);
    read_frames(error, &where, &innermost);

    FG_SCOPED const struct fg_held held = fg_enter(); /* It is released before the references. */
    source[0] = '\0';
    if (where.file[0])
        fg_source_line(&where, source, sizeof source);
    struct fg_text *json = fg_record_begin("exception");
    fg_json_string(json, "summary", type);
    fg_json_string(json, "message", message);
    fg_frame_write(&where, "where", json);
    fg_json_string(json, "source", source);
    fg_frame_write(&innermost, "innermost", json);
    fg_json_bool(json, "has_sequel", depth > 0);
    fg_record_commit(json);
}

static bool can_record(void)
{
    return fg_settings.is_enabled && fg_records_are_kept() && fg_tid() == fg_process.pid &&
           find_api();
}

static void record(void *error)
{
    void *type, *value, *traceback;
    api.fetch_error(&type, &value, &traceback);
    record_chain(error, 0);
    api.restore_error(type, value, traceback);
}

/* The job may call sys.excepthook itself. Only Python sets sys.last_value before it does. */
static void record_uncaught(void)
{
    void *error = api.sys_attribute("last_value");
    if (error && error != last_recorded && can_record() && error != api.none) {
        last_recorded = error;
        has_chosen_to_exit = false;
        record(error);
    }
}

static void *sys_excepthook(void *module, void *const *arguments, ssize_t count)
{
    record_uncaught();
    return real_excepthook(module, arguments, count);
}

/* A spawned worker catches its own SystemExit, and calls sys.exit again with that status. */
static bool is_repeated_exit(void)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    return fg_python_is_in("spawn_main");
}

/* Hydra and torch.multiprocessing catch the exception, print it and call sys.exit. */
static void *sys_exit(void *module, void *const *arguments, ssize_t count)
{
    if (count == 1 && can_record() && !is_repeated_exit()) {
        void *type, *error, *traceback;
        api.handled(&type, &error, &traceback);
        const bool is_failure = api.is_true(arguments[0]) == 1;
        api.clear_error();
        has_chosen_to_exit = is_failure && (!error || error == api.none);
        if (is_failure && !has_chosen_to_exit)
            record(error);
        api.decref(type);
        api.decref(error);
        api.decref(traceback);
    }
    return real_exit(module, arguments, count);
}

/* Changes the built-in function's PyMethodDef, so that the job sees the same object as before. */
static void wrap(const char *attribute, const char *name, fast_function *wrapper,
                 fast_function **real)
{
    const size_t object_header = fg_python.is_free_threaded ? 32 : 16;
    const uintptr_t function = (uintptr_t)api.sys_attribute(attribute);
    struct fg_method *method = function ? *(struct fg_method **)(function + object_header) : NULL;
    if ((uintptr_t)method < fg_python.start || (uintptr_t)(method + 1) > fg_python.end ||
        method->flags != FG_METH_FASTCALL || method->name < fg_python.start ||
        method->name >= fg_python.end || strcmp((const char *)method->name, name) != 0)
        return;
    *real = (fast_function *)method->function;
    fg_object_overwrite(&python.object, (uintptr_t)&method->function, (uintptr_t)wrapper);
}

static int watch(void *unused)
{
    (void)unused;
    FG_SCOPED const struct fg_held held = fg_enter();
    if (is_watching || !fg_python.layout || !fg_object_at(fg_python.start, &python) ||
        !FIND(sys_attribute, "PySys_GetObject"))
        return 0;
    is_watching = true;
    wrap("__excepthook__", "excepthook", sys_excepthook, &real_excepthook);
    wrap("exit", "exit", sys_exit, &real_exit);
    return 0;
}

void fg_exceptions_note_sigaction(int number, const struct sigaction *action, uintptr_t caller)
{
    const bool is_start = number == SIGXFSZ && action->sa_handler == SIG_IGN;
    const bool is_shutdown = number == SIGINT && action->sa_handler == SIG_DFL && is_watching &&
                             python.start == fg_python.start;
    if (!(is_start || is_shutdown) || caller < fg_python.start || caller >= fg_python.end ||
        !fg_records_are_kept() || fg_python.is_initialized() || !fg_python.this_thread())
        return;
    if (is_start)
        watch(NULL);
    else /* The job may have an excepthook that does not call Python's. */
        record_uncaught();
}

void fg_exceptions_watch_late(void)
{
    if (!is_watching && fg_python.add_pending_call)
        fg_python.add_pending_call(watch, NULL);
}

bool fg_has_chosen_to_exit(void)
{
    return has_chosen_to_exit;
}
