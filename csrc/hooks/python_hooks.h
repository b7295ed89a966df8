/* Turns a fork that the shim stopped into an UnsafeForkError, or into a spawned child.
 *
 * os.fork, os.forkpty, os.exec* and _posixsubprocess.fork_exec are wrapped in their method tables.
 * That works under any name, on any thread and under python -I, and adds no Python frame. None of
 * forkguard's Python is imported until a fork has been stopped. An audit hook was not used because
 * it doubles the time of code that often calls id(), such as deepcopy. */
#pragma once

#include "loader/objects.h"

/* Call it, with the lock held, once a fork could be dangerous. It wraps the methods once, and only
 * if the settings need that. */
void fg_python_hooks_install(void);

/* Wraps _posixsubprocess if it is a shared library that loads later. The caller holds the lock. */
void fg_python_hooks_attach(const struct fg_object *object, const char *path);

/* Whether _boot/start_hooks.py must run at start: for --workers server, --stall-after, --assume. */
bool fg_python_needs_early_boot(void);

/* Runs that file as a pending call, for a Python that ignores PYTHONPATH or sitecustomize (-I, -E,
 * -S). The caller must not hold the lock. */
void fg_python_hooks_request(void);
