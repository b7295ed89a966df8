/* Reads glibc's private table of fork handlers.
 *
 * That is the only way to learn of a handler that was registered before install(), or by a library
 * opened with RTLD_DEEPBIND. The table has no symbol and its layout depends on the release, so it
 * is found by searching for our own entry. Hold the lock. */
#pragma once

#include "verdict/handlers.h"

/* "slot" is where libc keeps the prepare handler. */
typedef void (*fg_handler_visitor)(const struct fg_registration *registration, fg_handler *slot,
                                   void *context);

/* Visits every entry except "own". False if the table cannot be found. */
bool fg_libc_each_handler(const struct fg_registration *own, fg_handler_visitor visit,
                          void *context);
