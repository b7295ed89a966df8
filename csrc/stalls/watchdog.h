/* The one thread of ours, which exists only under --watch or --stall-after. It needs no GIL, takes
 * no signal, and has descriptors of its own. Do not hold the lock, unless told to. */
#pragma once

#include "base/rank.h"
#include "loader/objects.h"

/* As a Python or an MPI program starts. It gets a watchdog unless its rank has one above it, which
 * portrays its descendants too. Other programs get none: a shell or a container's runtime may
 * depend on having one thread. */
void fg_watchdog_start_with_program(bool is_lead);
/* For a process that turns out to take part in collectives. Idempotent. */
void fg_watchdog_start(void);
void fg_watchdog_stop(void);

/* With several threads, Python 3.12 and later warn at os.fork, and some namespaces are refused. So
 * where ours is the only other one, it leaves for that moment. True if it has, and must be brought
 * back. */
bool fg_watchdog_step_aside(void);
void fg_watchdog_come_back(void);

/* For a main thread that calls pthread_exit. The last thread to end flushes the job's buffers, and
 * that may be ours, so from here on it shares the job's descriptors. */
void fg_watchdog_outlive_main_thread(void);

/* A framework's word goes before the launcher's: torch's own spawn sets no variable. */
void fg_watchdog_learn_rank(int rank, int world_size);
/* Hold the lock. */
struct fg_rank fg_watchdog_rank(void);

/* From the watchdog. When a rank merely exits, MPICH's launcher leaves other hosts' ranks running.
 */
void fg_watchdog_ask_launcher_to_abort(void);

/* Safe in the child of a vfork. */
void fg_watchdog_note_exit(int status);
