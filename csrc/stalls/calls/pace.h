/* How long this process has waited for other ranks, in slices of equal numbers of collectives. A
 * rank that waits much less than the others in most slices is a straggler. Needs no lock. */
#pragma once

#include "base/json.h"
#include "base/system.h"

/* Idempotent. Hold the lock, and call it before the rest. */
void fg_pace_start(void);

/* Monotonic, and with no system call. The coarse one advances only every few milliseconds. */
int64_t fg_coarse_ns(void);
int64_t fg_precise_ns(void);

void fg_pace_step(void);
/* For a wait that ends now. Waits that overlap are counted once. */
void fg_pace_add_wait(int64_t began_coarse_ns);

/* Adds "pace". */
void fg_pace_write(struct fg_text *json);
void fg_pace_forget(void);
