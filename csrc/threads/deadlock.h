/* Decides whether a blocked thread of a forked child waits for threads that the fork left behind.
 * A wait alone proves nothing: it must be in a runtime that lost threads, or for a lock that a lost
 * thread held. Hold the lock. */
#pragma once

#include "stacks/waits.h"
#include "threads/trip.h"

/* Whether such a wait can be a deadlock at all. It reads nothing of the process. */
bool fg_deadlock_is_possible(const struct fg_blocked *wait);

/* The process must be the open target. The result is static, or NULL. */
const struct fg_trip *fg_deadlock_find(pid_t pid, pid_t thread);

/* A hash of where the thread is in its Python code. The process must be the open target. */
uint64_t fg_deadlock_position(pid_t thread);

/* Adds "deadlock", with the facts of the cause, if a thread of the process has one now. */
void fg_deadlock_write_cause(pid_t pid, struct fg_text *json);
