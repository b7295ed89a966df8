/* /tmp/forkguard-RUN-UID holds the records of a process that has changed from root to another user,
 * who cannot write to root's directory. Before the change, root leaves a marker among its own
 * records. Readers only follow such markers, so that other users cannot add records to a run.
 *
 * These functions write no memory except the stack, so a vfork child may call them. */
#pragma once

#include "base/system.h"
#include "base/text.h"

/* Call as root, before the change. */
void fg_user_directory_write_marker(uid_t user);

/* Call after the change. If the change failed, this removes the marker. */
void fg_user_directory_make(uid_t user, bool has_changed);

/* Puts into an empty text this user's directory if there is one, or else the `out` setting. */
void fg_user_directory_or_out(struct fg_text *path);
