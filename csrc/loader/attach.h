/* Puts the wrappers in place in a process that was started without LD_PRELOAD. */
#pragma once

#include <stdbool.h>

/* Call once, from the constructor: the loader's lock then keeps every library whole. It is never
 * undone. False if the system forbids the change: forks are then still seen, by our own fork
 * handler, but native ones cannot be refused. */
bool fg_attach(void);
