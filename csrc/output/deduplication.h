/* What a process and the children that it forks have told the user already. Hold the lock. */
#pragma once

#include "base/system.h"

/* Call before a fork, so that the child shares the list. */
void fg_family_found(void);

/* So that a pool of workers which all die alike prints one message. */
bool fg_family_is_first_to_tell(uint64_t news);
