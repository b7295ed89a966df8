/* After `forkguard env`, forkguard's own commands start with the shim too. They are no part of the
 * job: a report that counted itself would pass a run in which nothing was guarded. */
#pragma once

#include <stdbool.h>

bool fg_is_own_command(void);
