/* Counts the bytes that move through TCP sockets: /proc/PID/io leaves out send and recv. Hold the
 * lock. */
#pragma once

#include "base/system.h"

/* Smaller reads, writes and packets are the polls and heartbeats of an idle job. */
#define FG_SMALLEST_DATA_PIECE 256

/* What the sockets of these processes have moved since the last call. A pid of 0 is this process.
 */
int64_t fg_sockets_moved_bytes(const pid_t *processes, size_t count);
