/* This process's pid, host and rank. Hold the lock. */
#pragma once

#include "base/rank.h"

struct fg_process {
    pid_t pid;
    bool is_forked; /* a child that has not called exec */
    struct fg_rank place;
    bool is_place_from_framework; /* No variable overrides it then. */
    char host[65];
};

extern struct fg_process fg_process;

/* Updates fg_process. True on the first call in each process. */
bool fg_process_refresh(pid_t pid);
