/* What a rank says of a stall on standard error, when no report is sure to show its part. Each
 * message is a few lines for the reader, and then its records for `forkguard explain`.
 * Hold the lock. */
#pragma once

#include "stalls/control_files.h"
#include "stalls/dump.h"

/* "bell" is NULL when no rank is known to wait. */
void fg_stall_message_dump(const struct fg_dump *dump, const struct fg_bell *bell);
void fg_stall_message_event(const char *news, const struct fg_text *record);
