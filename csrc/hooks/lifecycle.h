/* The shim's start and end in a process, and what it does when a library loads or unloads. */
#pragma once

#include <stdbool.h>

#include "output/enter.h"

/* Idempotent. Another library's constructor may call a wrapper before our own has run. */
void fg_start(void);

/* False under FORKGUARD_DISABLE, where every wrapper only calls the real function. */
bool fg_is_watching(void);

/* Whether this is the process that a launcher started as a rank. Safe in the child of a vfork. */
bool fg_is_rank_leader(void);

/* Call only while the loader's lock is held, from a library's initialiser. */
void fg_on_library_load(void);
void fg_on_library_unload(void *library);

/* For install(): sets up what --watch and --stall-after set up at the start of a program. */
void fg_watch_late(void);

/* Writes the last counts, before an exit or an exec. Safe in the child of a vfork. */
void fg_process_ending(void);
