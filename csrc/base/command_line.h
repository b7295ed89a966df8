/* What this process's command line says, as it was at the first call. */
#pragma once

#include <stdbool.h>

/* After `forkguard env`, forkguard's own commands load the shim too. They must not be recorded:
 * `forkguard report` would count itself, and pass a run in which nothing was guarded. */
bool fg_is_own_command(void);

/* The script or module that `python` runs, without its directory. Empty for any other program, and
 * for -c: no other word may be recorded, since it may be a secret. */
const char *fg_python_script(void);

bool fg_is_shell(void);
