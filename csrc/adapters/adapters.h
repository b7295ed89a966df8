/* Which library gets which hooks. To support another library, add a file here that defines a
 * struct fg_adapter, and list it in adapters.c. */
#pragma once

#include "loader/divert.h"

/* What a set of hooks is for. They are installed only while that feature is on. */
enum fg_feature {
    FG_FOR_FORKS,    /* always on */
    FG_FOR_RESTARTS, /* always on */
    FG_FOR_STALLS,   /* --stall-after */
    FG_FOR_ASSUME    /* --assume */
};

struct fg_adapter {
    char symbol[40]; /* An object that defines this symbol gets the hooks. */
    enum fg_feature feature;
    struct fg_diversion *rows;
    size_t row_count;
    /* The rest is optional. "attach" runs before the rows are diverted, and may run again for the
     * same object. The others run without the lock: see the functions below. */
    void (*attach)(const struct fg_object *object, const struct fg_object *before_new);
    void (*after_attach)(void);
    void (*catch_up)(void);
    bool (*is_running)(void);
    void (*before_fork)(void);
    void (*in_child)(void);
};

/* Installs the hooks of each object after "before_new". Hold the lock. */
void fg_adapters_attach(const struct fg_object *before_new);
/* Call after that, without the lock. */
void fg_adapters_after_attach(void);

/* For libraries that were started before their hooks were in place. Do not hold the lock. */
void fg_adapters_catch_up(enum fg_feature feature);

/* For an armed fork: before it, and in its child. Do not hold the lock. */
void fg_adapters_before_fork(void);
void fg_adapters_in_child(void);

/* Whether this process has ever loaded a library through which it can join a job. */
bool fg_adapters_can_join_job(void);
/* Whether such a library has been started and not shut down. Do not hold the lock. */
bool fg_adapters_any_running(void);
