/* Finds out whether a prepare handler aborts, by running only that handler in a probe process. */
#pragma once

#include "verdict/handlers.h"

/* The probe is itself a fork, so call this only while no memory is registered. The job sees no
 * SIGCHLD, no output and no core file. Hold the lock. */
enum fg_prediction fg_probe(fg_handler handler);
