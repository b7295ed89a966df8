/* The user's settings: from the environment at start, or later from install(). */
#pragma once

#include "base/system.h"

enum fg_mode {
    FG_MODE_LOG,
    FG_MODE_RAISE,
    FG_MODE_ABORT,
    FG_MODE_SPAWN,
    FG_MODE_FIX
};

struct fg_settings {
    bool is_enabled;
    bool is_verbose;
    bool unfolds_stacks; /* -v under `run`, whose summary lists the safe forks in our place */
    bool is_preloaded;
    bool is_interposed; /* The wrappers are in place, by LD_PRELOAD or by patching. */
    bool is_watched;    /* The watchdog thread is wanted. */
    bool kills_on_stall;
    int64_t stall_after_ms; /* 0: off */
    enum fg_mode mode;
    const char *profile_name; /* of --assume, or NULL */
    char run[80];
    char out[FG_PATH_SIZE]; /* empty: keep no records */
};

extern struct fg_settings fg_settings;

bool fg_settings_unfold_stacks(void);
void fg_settings_from_environment(void);

/* False, with nothing changed, if there is no such mode. */
bool fg_settings_set_mode(const char *name);
const char *fg_mode_name(enum fg_mode mode);
