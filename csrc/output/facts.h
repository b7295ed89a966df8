/* A situation in the catalogue's terms: the conditions that hold, and the values for the
 * placeholders. The shim's message and the later report are both worded from these. */
#pragma once

#include "base/json.h"
#include "catalogue.h"

struct fg_facts {
    uint64_t conditions;
    char values[FG_VALUE_COUNT][256];
};

void fg_facts_set(struct fg_facts *facts, uint64_t condition, bool holds);
void fg_facts_set_value(struct fg_facts *facts, enum fg_value name, const char *value);
void fg_facts_write(const struct fg_facts *facts, struct fg_text *json);
