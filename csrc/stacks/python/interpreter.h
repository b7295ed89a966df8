/* The job's CPython, if it has one: found by symbol, so that one binary serves every release. */
#pragma once

#include "loader/objects.h"
#include "stacks/python/layout.h"

/* Our code in the job has this before its file's name, so that coverage tools skip it. */
#define FG_OWN_FILE_PREFIX "<forkguard>"

struct fg_python {
    uintptr_t start, end; /* of the object that holds the interpreter; 0 without one */
    char version[16];
    int minor;
    bool is_free_threaded;
    bool has_unknown_fork_exec;            /* Its arguments cannot be turned into a spawn. */
    const struct fg_python_layout *layout; /* NULL for a release that we cannot read */
    uintptr_t code_type, string_type;
    uintptr_t runtime; /* _PyRuntime, from 3.7 */

    /* None of these needs the GIL. */
    int (*is_initialized)(void);
    void *(*this_thread)(void);
    void *(*main_interpreter)(void);
    void *(*first_thread)(void *interpreter);
    int (*add_pending_call)(int (*call)(void *), void *argument);

    int (*run_string)(const char *source, void *flags);
};

extern struct fg_python fg_python;

/* That of the process which this thread is looking at: see loader/target_process.h. */
const struct fg_python *fg_target_python(void);

/* Reads what the subject's shim exports as forkguard_python. False if it has another shape. */
bool fg_python_read_published(uintptr_t address, struct fg_python *python,
                              char directory[FG_PATH_SIZE]);

/* Hold the lock, in a constructor: only there is the object known to be relocated. */
void fg_python_consider(const struct fg_object *object);

void fg_python_forget(void);

/* The directory that relative file names start from: up to 3.8, __main__'s is relative. */
const char *fg_python_start_directory(void);
void fg_python_check_start_directory(const char *relative_name);
