/* libfabric 1.11.0 catches SIGTERM to unlink its shared memory, and then does not pass it on. A
 * worker would remove its parent's files and survive Pool.terminate(), which waits for ever. */
#pragma once

#include <signal.h>

/* Call before each change of SIGTERM's action. */
void fg_sigterm_note_change(const struct sigaction *coming);

/* In a child: restores the action that libfabric displaced, or else the default. */
void fg_sigterm_take_back(void);
