/* Detects paths that another user has created in a world-writable directory such as /tmp, by the
 * rules of forkguard/_util/trusted_paths.py. The shim checks again because each host has its own
 * /tmp. These functions write only to the stack. */
#pragma once

#include <errno.h>

#include "base/system.h"

/* The errno for an untrusted directory. */
#define FG_UNTRUSTED EUSERS

/* Whether the owner is neither root nor the one that our own files get in that directory. */
bool fg_is_foreign(uid_t owner, const char *directory);

/* Whether another user controls a part of this absolute path. Edits the string, and restores it. */
bool fg_is_untrusted(char *directory);
