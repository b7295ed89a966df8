/* --assume: judges a fork as a cluster's profile says, once the job has started what would load its
 * fabric there. A real hazard goes first. Hold the lock, unless told otherwise. */
#pragma once

#include "verdict/facts.h"

/* Takes the text of forkguard/config/profiles.py, or an empty one. */
void fg_assumption_set(const char *profile);
/* NULL without an assumption. Needs no lock. */
const char *fg_assumption_name(void);
/* Writes that a profile is in force, for when the file's first line did not know. */
void fg_assumption_announce(void);

/* From this thread's line on, forks are judged by the profile. Takes the lock itself. */
void fg_assumption_begin_hazard(const char *cause);

void fg_assumption_apply(struct fg_hazard *hazard);
void fg_assumption_add_facts(struct fg_facts *facts);

/* The minor version of the cluster's Python while the hazard lasts, else 0. Needs no lock. */
int fg_assumed_python(void);
