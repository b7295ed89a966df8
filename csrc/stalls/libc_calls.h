/* Wraps the libc functions that behave differently with a second thread: see watchdog.h. */
#pragma once

/* Patches libc's own symbol table, which also covers ctypes.CDLL("libc.so.6"). Idempotent.
 * Hold the lock, in a constructor or in install(). */
void fg_libc_calls_divert(void);
