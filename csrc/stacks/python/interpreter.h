/* The job's CPython, if it has one. It is found by symbol, so one binary serves every version. */
#pragma once

#include "loader/objects.h"
#include "stacks/python/versions.h"

/* Prefixed to the file names of forkguard's code in the job, so that coverage tools skip them. */
#define FG_OWN_FILE_PREFIX "<forkguard>"

struct fg_python {
    uintptr_t start, end; /* of the object that holds the interpreter; 0 without one */
    char version[16];
    int minor;
    bool is_free_threaded;
    bool has_unknown_fork_exec;            /* If so, a subprocess is never redirected to a spawn. */
    const struct fg_python_layout *layout; /* NULL for a version that is not in the table */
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

/* fg_target_open, plus reading the target's interpreter. Close it with fg_target_close. */
const char *fg_python_open_target(pid_t pid);

/* The target's interpreter. Do not call its functions: they may be in another process. */
const struct fg_python *fg_target_python(void);

/* Checks whether the object is CPython. Call it with the lock held, from a constructor: only
 * there is the object sure to be relocated. */
void fg_python_note_loaded(const struct fg_object *object);

void fg_python_forget(void);

/* Sends the interpreter's own calls of a libc function to the wrapper, if it makes any. Hold the
 * lock, and call it once for each name. */
void fg_python_rebind(const char *name, void *wrapper, void **real);

/* The directory that relative file names start from. Up to 3.8, __main__'s name is relative. */
const char *fg_python_start_directory(void);
void fg_python_check_start_directory(const char *relative_name);

/* The directory of the target's shim and of forkguard's Python code. Ends in a slash. */
const char *fg_package_directory(void);
