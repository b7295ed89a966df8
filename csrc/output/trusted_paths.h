/* Tells what another user has put in a place such as /tmp, by the rules of
 * forkguard/_util/trusted_paths.py. The shim judges for itself, since each host has a /tmp of its
 * own. These write no memory but the stack. */
#pragma once

#include <errno.h>

#include "base/system.h"

/* The errno for a directory that is refused. */
#define FG_STRANGERS EUSERS

/* Whether the owner is neither root nor the one that our own files get in that directory. */
bool fg_is_foreign(uid_t owner, const char *directory);

/* Whether a stranger made a part of this absolute path. It is changed meanwhile, and restored. */
bool fg_is_strangers(char *directory);
