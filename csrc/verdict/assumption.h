/* --assume: judges forks by a cluster's profile, from the call that would start the fabric on that
 * cluster. A real hazard takes precedence. Hold the lock, unless noted otherwise. */
#pragma once

#include "output/facts.h"
#include "verdict/hazard.h"

/* Takes the text that forkguard/config/profiles.py makes, or an empty one. */
void fg_assumption_set(const char *profile);
/* Records that a profile is in force. The file's header may have been written without it. */
void fg_assumption_record(void);

/* From now on, forks are judged by the profile. "cause" names the call. Takes the lock itself. */
void fg_assumption_begin_hazard(const char *cause);

void fg_assumption_apply(struct fg_hazard *hazard);
void fg_assumption_add_facts(struct fg_facts *facts);

/* The minor version of the cluster's Python once the hazard has begun, else 0. Needs no lock. */
int fg_assumed_python(void);
