/* Starts a program as CPython's _posixsubprocess.fork_exec would, but by vfork: no fork handler
 * runs and no memory is copied.
 *
 * posix_spawn works the same way, but it cannot set a umask, a user or a group, or distinguish a
 * bad directory from a bad program. Before glibc 2.34 it cannot close descriptors, and before 2.24
 * it falls back to fork. */
#pragma once

#include "base/system.h"

/* Mirrored in forkguard/_job/spawn.py. A descriptor, id or mask of -1 means "unchanged". */
struct fg_spawn_request {
    char *const *arguments, *const *executables, *const *environment; /* NULL-terminated */
    const char *directory;
    const char *directory_failure; /* what this Python's error protocol calls a failed chdir */
    const int *kept;               /* ascending */
    const gid_t *groups;
    int64_t kept_count, group_count;
    int64_t streams[3];
    int64_t parents_ends[4];
    int64_t error_pipe;
    int64_t closes_others, restores_signals, starts_session;
    int64_t process_group, user, group, umask;
};

/* The child's pid, or minus the errno. The child reports its own failure through the pipe. */
pid_t fg_spawn(const struct fg_spawn_request *request);
