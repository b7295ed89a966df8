/* Reads glibc's private table of fork handlers.
 *
 * That is the only way to learn of a handler that was registered before install(), or by a library
 * opened with RTLD_DEEPBIND. The table has no symbol and its shape depends on the release, so it
 * is recognised by our own entry in it. Hold the lock. */
#pragma once

#include "verdict/handlers.h"

/* False if the table cannot be found. "slot" is where libc keeps the prepare handler. */
bool fg_libc_each_handler(void (*visit)(const struct fg_registration *registration,
                                        fg_handler *slot, void *context),
                          void *context);
