/* Installs the libc wrappers in a process that was started without LD_PRELOAD. */
#pragma once

#include <stdbool.h>

/* Call once, from the constructor, where the loader's lock keeps libraries from being unloaded.
 * It is never undone. False if the system forbids the patching: our fork handler then still sees
 * forks, but native ones cannot be refused. */
bool fg_attach(void);
