/* Works out what ran out when a fork failed with ENOMEM. */
#pragma once

#include "output/facts.h"
#include "verdict/devices.h"

/* Adds huge pages or overcommit as the cause, if the kernel's figures show it. Hold the lock. */
void fg_enomem_explain(const struct fg_devices *devices, struct fg_facts *facts);
