/* Reads memory that may be unmapped, or that another thread may free meanwhile, without crashing.
 * The kernel does the copying, through /proc/PID/mem. */
#pragma once

#include <string.h>

#include "base/system.h"

bool fg_peek(void *into, uintptr_t address, size_t size);
bool fg_peek_string(char *into, uintptr_t address, size_t size);

extern bool fg_has_missing_pages __attribute__((visibility("hidden")));

/* Like fg_peek, but a plain memcpy if the caller knows that the memory cannot go away. */
static inline __attribute__((always_inline)) bool fg_load(void *into, uintptr_t address,
                                                          size_t size, bool stable)
{
    if (!stable || fg_has_missing_pages)
        return fg_peek(into, address, size);
    memcpy(into, (const void *)address, size);
    return true;
}

/* Makes this thread read another process, until fg_peek_close. Takes over the descriptor of that
 * process's memory. If it is negative, every read fails. */
void fg_peek_redirect(int fd);
/* While the lock is held, reads share one descriptor. fg_unlock closes it with this. */
void fg_peek_close(void);
/* Closes that descriptor only if the next read can reopen it. False if nothing was closed. */
bool fg_peek_free_descriptor(void);

/* Call in a child that did not inherit some pages: any of the job's memory may then be missing. */
void fg_distrust_memory(void);
bool fg_is_memory_trusted(void);
