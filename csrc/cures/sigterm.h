/* libfabric 1.11.0 catches SIGTERM to unlink its shared memory, and then ignores the signal. A
 * worker would remove its parent's files and survive Pool.terminate(), which then hangs. */
#pragma once

#include <signal.h>

/* Call before each change of SIGTERM's action. */
void fg_sigterm_note_change(const struct sigaction *new_action);

/* In a child: restores the action that libfabric replaced, or else the default. */
void fg_sigterm_restore(void);
