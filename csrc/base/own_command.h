/* After `forkguard env`, forkguard's own commands load the shim too. They must not be recorded:
 * `forkguard report` would count itself, and pass a run in which nothing was guarded. */
#pragma once

#include <stdbool.h>

bool fg_is_own_command(void);
