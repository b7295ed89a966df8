/* The watchdog's thread, which exists under --watch or --stall-after. It needs no GIL, blocks the
 * job's signals and has its own descriptor table. Call these without the lock, except as noted. */
#pragma once

#include "base/rank.h"
#include "loader/objects.h"

/* For a Python or MPI program, as it starts. It gets a watchdog unless an ancestor with the same
 * rank has one, since that one dumps its descendants too. Other programs get none: a shell or a
 * container runtime may depend on having a single thread. */
void fg_watchdog_start_with_program(bool is_lead);
/* For a process that turns out to make collective calls. Idempotent. */
void fg_watchdog_start(void);
void fg_watchdog_stop(void);

/* With more than one thread, Python 3.12 and later warn at os.fork, and the kernel refuses some
 * namespaces. So if the watchdog is the only other thread, it exits for the duration of such a
 * call. If this returns true, call fg_watchdog_resume afterwards. */
bool fg_watchdog_pause(void);
void fg_watchdog_resume(void);

/* For a main thread that calls pthread_exit. The last thread to exit flushes the job's stdio
 * buffers. That may be the watchdog, so from here on it shares the job's descriptors. */
void fg_watchdog_on_main_thread_exit(void);

/* A framework's rank overrides the launcher's, because torch's own spawn sets no variable. */
void fg_watchdog_set_rank(int rank, int world_size);
void fg_watchdog_set_rank_if_unknown(int rank, int world_size);
/* The framework has left its world of this size, so that the next need not be larger. */
void fg_watchdog_forget_world(int world_size);
/* Hold the lock. */
struct fg_rank fg_watchdog_rank(void);

/* Kills the descendants and exits, for --kill-on-stall. On the watchdog's thread; hold the lock. */
void fg_watchdog_exit_rank(void);

/* Safe in the child of a vfork. */
void fg_watchdog_note_exit(int status);
