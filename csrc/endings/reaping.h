/* Records how this process's children end, from its own calls of wait and kill. None of this needs
 * the lock, and a signal handler may call it. */
#pragma once

#include "base/json.h"
#include "base/system.h"

/* In the parent, after a fork. */
void fg_reaping_note_fork(pid_t child, int site);
/* Call before the signal is sent. A negative target is a process group, as for kill. */
void fg_reaping_note_signal(pid_t target, int number);
/* One of "signal" and "status" is 0, or both are. */
void fg_reaping_note_end(pid_t child, int signal, int status);

/* In a new child, these two answer for the parent until fg_enter. */
bool fg_has_reaped(void);
/* How many of this process's children exited with 0. */
int64_t fg_reaping_count_successes(void);

/* Adds "forked_at" and "through", if we saw that fork. Hold the lock. */
void fg_reaping_write_origin(pid_t child, struct fg_text *json);
/* Adds "deaths": the last few children that a signal killed. Hold the lock. */
void fg_reaping_write_deaths(struct fg_text *json);
