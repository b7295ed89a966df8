/* Notices an exec that leaves the shim behind, so that no report vouches for what follows.
 *
 * These run in the child of a vfork too: they take no lock and write no memory but the stack. */
#pragma once

#include "system.h"

struct fg_exec_note {
    char path[1024]; /* of the record file that this exec made, or empty */
};

void fg_exec_begin(const char *program, bool searches_path, char *const *environment,
                   struct fg_exec_note *note);

/* The exec has failed, so the note is taken back. Leaves errno alone. */
void fg_exec_failed(const struct fg_exec_note *note);
