/* Reviews one fork or restart before it happens: decides on an action, records it and prints the
 * message. */
#pragma once

#include "output/facts.h"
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

/* What the fork is for, if the Python hooks have said so. */
enum fg_purpose {
    FG_PURPOSE_UNKNOWN,
    FG_PURPOSE_EXEC,
    FG_PURPOSE_PREEXEC_FN,
    FG_PURPOSE_SERVED
};

struct fg_attempt {
    const char *name; /* "fork", "forkpty", ... */
    uintptr_t caller; /* a return address, to distinguish several calls made by one line */
    enum fg_purpose purpose;
    bool is_spawn_on_cluster; /* The assumed Python would not fork here. */
    bool may_postpone; /* It can be reviewed again, after the other fork handlers have run. */
    bool is_too_late;  /* Handlers are running already, so the fork cannot be refused. */
    const struct fg_facts *restart; /* set for an exec or a second start, and NULL for a fork */
};

struct fg_decision {
    enum fg_action action;
    int site;                /* 0 when nothing was recorded */
    fg_handler_set reviewed; /* the fabric handlers that were taken into account */
    fg_handler_set skipped;
    bool child_lacks_pages;
    bool is_dangerous;
    bool is_new_site;
    bool is_armed;     /* The child will lack threads, or a runtime. */
    bool is_postponed; /* Nothing was recorded, and the fork goes ahead. */
};

/* Takes the lock. Does not return if the mode says to abort. Preserves errno. */
struct fg_decision fg_review(const struct fg_attempt *call);
