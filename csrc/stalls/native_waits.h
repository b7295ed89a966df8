/* Recognises a thread that waits for other ranks where no hook sees it, by its native stack. Hold
 * the lock. */
#pragma once

#include "stalls/calls/tracker.h"

/* Looks at the thread that makes the calls, and at those that work for it. Returns the one that
 * waits, and describes its wait; or returns 0. */
pid_t fg_native_wait_find(pid_t caller, struct fg_call *call);
