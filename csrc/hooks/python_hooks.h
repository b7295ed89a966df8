/* Lets Python finish what the shim starts: raise UnsafeForkError, or spawn the child.
 *
 * os.fork, os.forkpty, os.exec* and _posixsubprocess.fork_exec get a wrapper in their method
 * tables. That reaches them under any name and on any thread, also under python -I. It adds no
 * frame, and none of our Python is imported until a fork has been stopped. An audit hook would
 * double the time of code that calls id() often, such as deepcopy. */
#pragma once

#include "loader/objects.h"

/* Call when a hazard has become possible. Idempotent; it does nothing in a mode that only
 * watches. Hold the lock. */
void fg_python_hooks_install(void);

/* _posixsubprocess may be a library of its own, and come later. Hold the lock. */
void fg_python_hooks_consider(const struct fg_object *object, const char *path);

/* Whether our Python must run from the start: under --workers server, --stall-after and --assume.
 */
bool fg_python_hooks_are_wanted(void);

/* For those, in a Python that ignores PYTHONPATH (-I, -E, -S): asks the interpreter to start our
 * Python at its next chance. Do not hold the lock. */
void fg_python_hooks_request(void);

/* Makes a call through ctypes raise as it returns: a ValueError of a new class with this dotted
 * name. Takes the GIL, so it is not for a fork. Do not hold the lock. */
void fg_python_raise_on_return(const char *class_name);
