/* Turns a hazard into the facts from which its message and its report are worded. Hold the lock. */
#pragma once

#include "output/facts.h"
#include "stacks/blame.h"
#include "verdict/hazard.h"

/* "route" is NULL for check(), where nothing is forking. */
void fg_evidence_collect(const struct fg_hazard *hazard, const struct fg_route *route,
                         struct fg_facts *facts);

/* Adds the loaded libfabric's release and the open devices, which a safe fork's facts leave out. */
void fg_evidence_add_fabric(struct fg_facts *facts, const struct fg_devices *devices);
