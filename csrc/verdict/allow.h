/* The blocks of forkguard.allow(), in which the user accepts dangerous forks. No lock is needed. */
#pragma once

#include <stdbool.h>

/* Opens (+1) or closes (-1) a block on this thread. */
void fg_allow_change(int change);
bool fg_allow_is_active(void);

/* Call in a new child, where the other threads' blocks no longer exist. */
void fg_allow_reset_in_child(void);
