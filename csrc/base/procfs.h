/* Reads processes and threads from /proc. None of this needs the lock. */
#pragma once

#include "base/system.h"
#include "base/text.h"

/* Throughout, a pid of 0 is this process, and a thread of 0 is the process as a whole. */
struct fg_task {
    char name[17];
    char state;     /* R, S, D, T, t or Z */
    bool is_forked; /* It has not called exec. */
    bool is_exiting;
    bool has_terminal;
    pid_t parent;
    int thread_count;
    int wait_status; /* of a zombie */
    int64_t cpu_ticks;
    int64_t reaped_ticks; /* of the children that it has waited for */
    int64_t start_ticks;  /* With the pid, it identifies a process uniquely. exec keeps both. */
};

struct fg_proc_path {
    char text[64];
};

struct fg_proc_path fg_proc_path(pid_t pid, pid_t thread, const char *name);
struct fg_proc_path fg_proc_fd_path(pid_t pid, int fd);
bool fg_descriptor_path(int fd, char *buffer, size_t size);
/* This process's, or -1. */
int64_t fg_pid_namespace(void);
bool fg_task_read(pid_t pid, pid_t thread, struct fg_task *task);
/* These return how many they stored. Parents come before their children. */
size_t fg_threads_list(pid_t pid, pid_t *threads, size_t room);
size_t fg_descendants_list(pid_t pid, pid_t *descendants, size_t room);
/* Counts the workers of this worker's fork server as descendants, although they are not. */
void fg_descendants_adopt(pid_t worker);
