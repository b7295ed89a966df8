/* Who this process is. Hold the lock. */
#pragma once

#include "base/json.h"
#include "base/rank.h"

struct fg_process {
    pid_t pid;
    bool is_forked; /* a child that has not called exec */
    struct fg_rank place;
    char host[65];
};

extern struct fg_process fg_process;

/* Brings fg_process up to date. True when it is a new process since the last call. */
bool fg_process_refresh(void);

void fg_process_write(struct fg_text *json);
void fg_process_write_thread(struct fg_text *json);
