/* The descendants that a watchdog looks at. */
#pragma once

#include "base/system.h"

/* Lists the descendants, without those that have a watchdog and theirs. Hold the lock. */
size_t fg_children_list_unwatched(pid_t *descendants, size_t room, bool *has_watched);
