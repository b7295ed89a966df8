/* The shim's start and end in a process, and the libraries that come and go in between. */
#pragma once

#include <stdbool.h>

#include "output/enter.h"

/* Idempotent. Another library's constructor may call a wrapper before our own has run. */
void fg_start(void);

/* False under FORKGUARD_DISABLE, where every wrapper only passes its call on. */
bool fg_is_watching(void);

/* Whether this is the process that a launcher started as a rank. Safe in the child of a vfork. */
bool fg_is_rank_leader(void);

/* Whether MPI or a training framework has been loaded. */
bool fg_has_job_library(void);

/* Call only while the loader's lock is held, from a library's initialiser. */
void fg_library_arrived(void);
void fg_library_leaving(void *library);

/* Does for install() what the settings --watch and --stall-after do as a program starts. */
void fg_watch_late(void);

/* Safe in the child of a vfork. */
void fg_process_ending(void);
