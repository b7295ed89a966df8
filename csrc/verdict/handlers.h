/* The pthread_atfork handlers of this process and their owners.
 *
 * libc is given a trampoline in place of each prepare handler of libfabric's. That is how one
 * handler can be skipped, and how a fork which went round our wrappers is still seen first. Hold
 * the lock, except in a trampoline. */
#pragma once

#include "verdict/fabric.h"
#include "verdict/fork_support.h"

typedef void (*fg_handler)(void);

struct fg_registration {
    fg_handler prepare, parent, child;
    void *library; /* the owner's __dso_handle, which libc unregisters it by */
};

#define FG_MAX_FABRIC_HANDLERS 16

/* A set of fabric handlers, by index. */
typedef uint16_t fg_handler_set;

enum fg_outlook {
    FG_OUTLOOK_UNKNOWN,
    FG_OUTLOOK_RETURNS,
    FG_OUTLOOK_ABORTS
};

struct fg_fabric_handler {
    struct fg_registration registration;
    struct fg_release release;
    bool is_adopted;            /* found in libc's table rather than seen registering */
    unsigned switches_at_start; /* libfabric's switches when it was registered or found */
    bool has_returned;          /* It really ran in this process, and did not abort. */

    bool is_probed;
    unsigned switches_at_probe;
    enum fg_outlook probe_result;
};

/* Notes a registration, and returns the prepare handler to pass on to libc. */
fg_handler fg_handlers_add(const struct fg_registration *registration);
void fg_handlers_remove(void *library);

/* Takes in the handlers that were registered out of our sight. */
void fg_handlers_adopt(void);

fg_handler_set fg_handlers_armed(void);
struct fg_fabric_handler *fg_fabric_handler(int index);

/* False when libfabric may have a handler that we do not know. */
bool fg_handlers_are_all_known(void);

void fg_handlers_write(struct fg_text *json);
