/* Records the exception that ends Python's main thread. No Python code of ours runs for it. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

/* Call for each sigaction that sets an action. Python makes one such call as it starts and one as
 * it shuts down, both with the GIL. No other hook of the shim runs at those moments. */
void fg_exceptions_note_sigaction(int number, const struct sigaction *action, uintptr_t caller);

/* For install(), which comes after Python's start. It needs no GIL. */
void fg_exceptions_watch_late(void);

/* Whether the job last called sys.exit with an error, outside of any exception's handler. */
bool fg_has_chosen_to_exit(void);
