/* Finds what a blocked thread waits for, from the system call that it is in. */
#pragma once

#include "base/json.h"
#include "base/system.h"

enum fg_wait_kind {
    FG_WAIT_NONE, /* running, or unknown */
    FG_WAIT_CHILD,
    FG_WAIT_LOCK,        /* Only a thread of the same process can release it. */
    FG_WAIT_SHARED_LOCK, /* Another process can release it. */
    FG_WAIT_SLEEP,
    FG_WAIT_READ,
    FG_WAIT_WRITE,
    FG_WAIT_POLL,
    FG_WAIT_OTHER,
};

struct fg_wait {
    enum fg_wait_kind kind;
    pid_t pid;          /* the awaited child, or 0 */
    int64_t timeout_ms; /* At most this long is left; -1 if unbounded or unknown. */
};

#define FG_NO_WAIT ((struct fg_wait){.kind = FG_WAIT_NONE, .timeout_ms = -1})

struct fg_blocked {
    int64_t call; /* -1 outside a system call, as in a page fault or when stopped */
    uintptr_t arguments[6];
    uintptr_t stack_pointer, next_instruction;
};

/* False if the thread is running, gone, or may not be inspected. A pid of 0 is this process. */
bool fg_blocked_read(pid_t pid, pid_t thread, struct fg_blocked *blocked);

/* Whether the thread waits for any of several descriptors. */
bool fg_blocked_is_poll(const struct fg_blocked *blocked);

/* The process must be the open target. */
struct fg_wait fg_wait_of(pid_t pid, const struct fg_blocked *blocked);
void fg_wait_write(const struct fg_wait *wait, struct fg_text *json);
