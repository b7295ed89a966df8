/* --on-finding. The first process to meet a finding leaves an empty file under .live/RUN/findings/.
 * forkguard/cli/on_finding.py runs the command and then fills that file. It runs in `forkguard run`
 * if that waits for the job, and otherwise in a helper. */
#pragma once

#include "base/system.h"

/* With a stall's number, the key of a stall that no merged report will cover. */
#define FG_STALL_REQUEST (UINT64_C(0x57a11) << 44)

/* Call once the finding is in the records. Hold the lock. False if there is no Python for it. */
bool fg_on_finding_request(uint64_t key);

/* A launcher kills what a job leaves behind, so an ending process waits for the helper. The second
 * also waits for another process's, for a finding that ends every rank at once. */
void fg_on_finding_await_own(void);
void fg_on_finding_await_last(void);
