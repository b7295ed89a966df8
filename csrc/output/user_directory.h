/* Where a process keeps its records once it has changed from root to another user, who cannot reach
 * root's directory: /tmp/forkguard-RUN-UID. Before the change, root leaves a marker among its own
 * records. Readers follow only such markers, so no stranger can add to a run.
 *
 * These write no memory but the stack. */
#pragma once

#include "base/system.h"
#include "base/text.h"

/* Call as root, before the change. */
void fg_user_directory_announce(uid_t user);

/* Call after it. If it has failed, the marker is taken back. */
void fg_user_directory_make(uid_t user, bool has_changed);

/* Puts into an empty text the directory that this process writes to: that one, or else `out`. */
void fg_user_directory_or_out(struct fg_text *path);
