#include "output/facts.h"

void fg_facts_set(struct fg_facts *facts, uint64_t condition, bool holds)
{
    if (holds)
        facts->conditions |= condition;
}

void fg_facts_set_value(struct fg_facts *facts, enum fg_value name, const char *value)
{
    fg_copy(facts->values[name], sizeof facts->values[name], value);
}

void fg_facts_write(const struct fg_facts *facts, struct fg_text *json)
{
    fg_json_open(json, "conditions", '[');
    for (size_t i = 0; i < FG_CONDITION_COUNT; i++) {
        if (facts->conditions >> i & 1)
            fg_json_string(json, NULL, fg_condition_names[i]);
    }
    fg_json_close(json, ']');
    fg_json_open(json, "values", '{');
    for (size_t i = 0; i < FG_VALUE_COUNT; i++) {
        if (facts->values[i][0])
            fg_json_string(json, fg_value_names[i], facts->values[i]);
    }
    fg_json_close(json, '}');
}
