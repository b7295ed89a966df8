/* What ran out when a fork failed with ENOMEM. */
#pragma once

#include "verdict/facts.h"

/* Adds huge pages or overcommit to the facts, or neither if the figures show neither. Hold the
 * lock. */
void fg_shortage_explain(const struct fg_devices *devices, struct fg_facts *facts);
