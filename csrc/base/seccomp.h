/* A seccomp filter may kill a process for a system call that the job itself never makes, and the
 * process cannot read its filter.
 *
 * So the shim only makes the calls behind libc's basic file, memory, signal and time functions,
 * which tests/shim/test_sandboxes.py lists. It checks here before any other call, and has a
 * fallback for each. */
#pragma once

#include "base/system.h"

/* These are the same on every architecture, and old headers lack them. */
#ifndef SYS_clone3
#define SYS_clone3 435
#endif
#ifndef SYS_close_range
#define SYS_close_range 436
#endif

enum fg_optional_call {
    FG_CALL_CLONE3,
    FG_CALL_CLOSE_RANGE,
    FG_CALL_UNSHARE,
    FG_CALL_TIMERS,
    FG_CALL_NETLINK,
    FG_CALL_EXECVE,
    FG_OPTIONAL_CALL_COUNT
};

/* If this thread has a new filter, tries the calls in a child process. Block signals first. */
void fg_seccomp_probe(void);

/* True if this thread has no filter, or if the call passed a probe under its current filters. */
bool fg_seccomp_allows(enum fg_optional_call call);
