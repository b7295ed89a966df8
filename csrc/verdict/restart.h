/* A rank may join its job only once. This detects a restart: an exec after the rank has joined, or
 * a second start of its library, after an exec or in a child. Do not hold the lock. */
#pragma once

#include "base/system.h"

/* A protocol by which a rank joins its job. Each library's adapter defines its own. */
struct fg_rendezvous {
    /* The launcher's variables that identify a rank of a job. A space follows each name. */
    const char *identity_variables;
    bool (*has_launcher)(void);
    /* The catalogue's conditions that say what a restart would lead to. */
    uint64_t (*restart_conditions)(bool has_launcher);
};

/* Call before each start of the library. False if the start is refused. */
bool fg_restart_review_start(const struct fg_rendezvous *rendezvous, const char *call);

/* Notes a start that no hook saw: one before install(), or one from Fortran. */
void fg_restart_note_started(const struct fg_rendezvous *rendezvous);

/* Whether this process has joined a job. Safe in the child of a vfork. */
bool fg_restart_has_joined(void);

/* Call before an exec, if this process has joined. "is_running" is false once its libraries have
 * shut down. Returns the site's number if the exec is refused, else 0. */
int fg_restart_review_exec(const char *call, const char *program, bool searches_path,
                           char *const *arguments, bool is_running);

/* Call after a failed exec, and when the records have moved. Safe in the child of a vfork. */
void fg_restart_rewrite_markers(void);
