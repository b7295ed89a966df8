/* Learns whether a prepare handler aborts by running it, alone, in a throw-away child. */
#pragma once

#include "verdict/handlers.h"

/* The child is itself a fork, so call this only while no memory is registered. The job sees no
 * SIGCHLD, no output and no core file. Hold the lock. */
enum fg_outlook fg_probe(fg_handler handler);
