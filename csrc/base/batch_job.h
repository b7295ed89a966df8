/* The scheduler's id of this job, as forkguard/_util/ranks.py makes it. */
#pragma once

#include "base/text.h"

/* Empty outside a batch job. The first call must come at start-up, or under the lock. */
const char *fg_batch_job(void);

/* Adds the text, with "_" for each byte that a run's id may not have in a file name. */
void fg_text_add_run_id(struct fg_text *text, const char *id);
