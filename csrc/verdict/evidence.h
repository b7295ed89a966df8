/* A situation in the catalogue's terms: which conditions hold, and the values for its blanks.
 * The message here and the report later are both worded from these. Hold the lock. */
#pragma once

#include "stacks/blame.h"
#include "verdict/hazard.h"

struct fg_facts {
    uint64_t conditions;
    char values[FG_VALUE_COUNT][256];
};

/* "route" is NULL when nothing is forking. */
void fg_facts_gather(const struct fg_hazard *hazard, const struct fg_route *route,
                     struct fg_facts *facts);

/* The loaded libfabric's release and the open devices, which a safe fork's facts leave out. */
void fg_facts_add_fabric(struct fg_facts *facts, const struct fg_devices *devices);

void fg_facts_set(struct fg_facts *facts, uint64_t condition, bool holds);
void fg_facts_write(const struct fg_facts *facts, struct fg_text *json);
