/* Threads of forkguard's own, which take none of the job's signals. Call these without the lock. */
#pragma once

#include "base/procfs.h"
#include "threads/creation.h"

/* False, with "pthread" set to 0, if the thread cannot be created. */
bool fg_own_thread_create(uintptr_t *pthread, fg_thread_routine *routine);
/* The thread calls this first. Dumps and censuses leave it out by that name. */
void fg_own_thread_set_name(void);
void fg_own_thread_join(uintptr_t pthread);

bool fg_is_own_thread(const struct fg_task *thread);
