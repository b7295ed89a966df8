/* The libc functions that a second thread would disturb: see watchdog.h. */
#pragma once

/* Stands in for them in libc's own symbol table, which also catches ctypes.CDLL("libc.so.6").
 * Idempotent. Hold the lock, in a constructor or in install(). */
void fg_libc_calls_divert(void);
