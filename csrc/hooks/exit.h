/* What is recorded of a process's exit status. */
#pragma once

/* Makes exit() call fg_exit_note. Call once. */
void fg_exit_watch(void);

/* Safe in the child of a vfork. */
void fg_exit_note(int status);

/* Call before an exec, or before the records move or stop. A rank whose file just ends would seem
 * to have been killed. Safe in the child of a vfork. */
void fg_exit_note_leaving(void);
