/* The pthread_atfork handlers of this process and their owners.
 *
 * libc gets a trampoline in place of each of libfabric's prepare handlers. That lets us skip one
 * handler, and review a fork that bypassed our wrappers before the handler aborts. Hold the lock,
 * except in a trampoline. */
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

/* What a prepare handler will do at the next fork. */
enum fg_prediction {
    FG_HANDLER_UNKNOWN,
    FG_HANDLER_RETURNS,
    FG_HANDLER_ABORTS
};

struct fg_fabric_handler {
    struct fg_registration registration;
    struct fg_release release;
    bool is_adopted;             /* found in libc's table rather than seen registering */
    unsigned variables_at_start; /* libfabric's variables when it was registered or found */
    bool has_returned;           /* It really ran in this process, and did not abort. */

    bool is_probed;
    unsigned variables_at_probe;
    enum fg_prediction probe_result;
};

/* Call once, at start. Registers the shim's own handlers with libc. Each trampoline will call
 * should_run with its handler's index. */
void fg_handlers_start(const struct fg_registration *own, bool (*should_run)(int index));

/* Notes a registration, and returns the prepare handler to pass on to libc. */
fg_handler fg_handlers_add(const struct fg_registration *registration);
void fg_handlers_remove(void *library);

/* Adds the handlers in libc's table whose registration we did not see. */
void fg_handlers_adopt(void);

fg_handler_set fg_handlers_armed(void);
struct fg_fabric_handler *fg_fabric_handler(int index);

/* False when libfabric may have a handler that we do not know. */
bool fg_handlers_are_all_known(void);

void fg_handlers_write(struct fg_text *json);
