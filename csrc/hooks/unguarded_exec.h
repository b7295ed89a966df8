/* Notices a program that is started without the shim, so that no report vouches for it.
 *
 * These run in the child of a vfork too: there they take no lock and write no memory but the stack.
 */
#pragma once

#include "base/system.h"

struct fg_exec {
    const char *call; /* "execve", "posix_spawn", ... */
    const char *program;
    char *const *arguments, *const *environment;
    bool searches_path;
    bool makes_child; /* The caller goes on beside the program. */
};

struct fg_exec_note {
    char path[1024]; /* of the record file that this exec made, or empty */
};

/* Leaves errno alone. */
void fg_exec_begin(const struct fg_exec *exec, struct fg_exec_note *note);

/* The exec has failed, so the note is taken back. Leaves errno alone. */
void fg_exec_failed(const struct fg_exec_note *note);
