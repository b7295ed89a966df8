/* Records a program that is started without the shim, so that no report calls its run clean.
 *
 * These also run in the child of a vfork, where they take no lock and write only to the stack. */
#pragma once

#include "base/system.h"

struct fg_exec {
    const char *call; /* "execve", "posix_spawn", ... */
    const char *program;
    char *const *arguments, *const *environment;
    bool searches_path;
    bool makes_child; /* The program runs in a new process, and the caller continues. */
};

struct fg_exec_record {
    char path[1024]; /* of the record file that this exec made, or empty */
};

/* Preserves errno. */
void fg_exec_begin(const struct fg_exec *exec, struct fg_exec_record *record);

/* Deletes the record again, after the exec has failed. Preserves errno. */
void fg_exec_failed(const struct fg_exec_record *record);
