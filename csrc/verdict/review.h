/* Judges one fork or restart before it happens: decides what to do, records it and tells the user.
 */
#pragma once

#include "verdict/facts.h"
#include "verdict/handlers.h"

enum fg_action {
    FG_LOGGED,
    FG_ALLOWED,
    FG_REFUSED,
    FG_ABORTED,
    /* The cures. */
    FG_SPAWNED, /* The caller starts the child by vfork instead. */
    FG_SKIPPED, /* The fork goes ahead without the aborting handler. */
    FG_SERVED,  /* The fork server makes the worker. */
};

/* What Python has told us that its fork is for. */
enum fg_purpose {
    FG_PURPOSE_UNTOLD,
    FG_PURPOSE_EXEC,
    FG_PURPOSE_PREEXEC_FN,
    FG_PURPOSE_SERVED
};

struct fg_call {
    const char *name; /* "fork", "forkpty", ... */
    uintptr_t caller; /* a return address, to tell apart the calls that one line makes */
    enum fg_purpose purpose;
    bool is_accepted;         /* inside allow() */
    bool is_spawn_on_cluster; /* The assumed Python would not fork here. */
    bool is_too_late;         /* Handlers are running already, so the fork cannot be refused. */
    const struct fg_facts *restart; /* The call is no fork, but an exec or a second start. */
};

struct fg_ruling {
    enum fg_action action;
    int site;                /* 0 when nothing was recorded */
    fg_handler_set reviewed; /* the fabric handlers that were taken into account */
    fg_handler_set skipped;
    bool child_lacks_pages;
};

/* Does not return if the mode says to abort. Leaves errno alone. */
struct fg_ruling fg_review(const struct fg_call *call);
