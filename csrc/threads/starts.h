/* Works out whose a thread is, and which line of the job started it. Hold the lock. */
#pragma once

#include "output/facts.h"
#include "stacks/native/stack.h"
#include "threads/table.h"

/* The start of what the calling thread is starting now, in the library that has this address.
 * A thread that runs no Python passes on the line of its own start, "creator". */
uint16_t fg_start_here(uintptr_t address, uint16_t creator);

/* The start of a thread whose creation we did not see. "library" is NULL for a Python thread. */
uint16_t fg_start_unseen(const struct fg_object *library, const char *thread_name, bool is_main);

/* A Python thread's start, refined by the function that it runs. 0 if it has not reached one. */
uint16_t fg_start_with_target(uint16_t start, uintptr_t python_thread);

/* The name under which a library's threads are listed. Valid until the next call. */
const char *fg_library_runtime_name(const struct fg_object *library);

/* False for threads that a child does not need. */
bool fg_start_arms(const struct fg_start *start);

/* Adds what the catalogue's lines say about "count" threads of this start. */
void fg_start_add_facts(const struct fg_start *start, int64_t count, struct fg_facts *facts);
/* Adds "where", "native_stack" and "started_us". The start must be the target process's. */
void fg_start_write(const struct fg_start *start, struct fg_text *json);
