#include "base/settings.h"

#include <stdlib.h>
#include <string.h>

#include "base/batch_job.h"
#include "base/text.h"

struct fg_settings fg_settings;

static const char mode_names[][8] = {
    [FG_MODE_LOG] = "log",     [FG_MODE_RAISE] = "raise", [FG_MODE_ABORT] = "abort",
    [FG_MODE_SPAWN] = "spawn", [FG_MODE_FIX] = "fix",
};

static const char *variable(const char *name)
{
    return getenv(name) ?: "";
}

/* "90" or "0.250"; 0 for anything else. */
static int64_t milliseconds(const char *name)
{
    const char *rest;
    const int64_t seconds = fg_parse_number(variable(name), &rest);
    if (seconds < 0 || seconds > INT32_MAX)
        return 0;
    int64_t total = seconds * 1000;
    for (int scale = *rest == '.' ? 100 : 0; scale && rest[1] >= '0' && rest[1] <= '9'; scale /= 10)
        total += (*++rest - '0') * scale;
    return total;
}

bool fg_settings_unfold_stacks(void)
{
    return fg_settings.is_verbose || fg_settings.unfolds_stacks;
}

/* As inherited_id() in forkguard/records/runs/__init__.py. */
static void read_run(void)
{
    struct fg_text run = FG_TEXT(fg_settings.run);
    fg_text_add(&run, variable("FORKGUARD_RUN"));
    if (run.length)
        return;
    fg_text_add(&run, variable("FORKGUARD_SESSION"));
    const size_t length = strlen(fg_batch_job());
    if (run.length && length) {
        fg_text_add(&run, "-");
        fg_text_add_run_id(&run, fg_batch_job() + (length > 40 ? length - 40 : 0));
    }
}

void fg_settings_from_environment(void)
{
    fg_settings.is_enabled = true;
    fg_settings.is_verbose = fg_env_is_true("FORKGUARD_VERBOSE");
    fg_settings.unfolds_stacks = fg_env_is_true("FORKGUARD_UNFOLD");
    fg_settings.stall_after_ms = milliseconds("FORKGUARD_STALL_AFTER");
    fg_settings.kills_on_stall = fg_env_is_true("FORKGUARD_KILL_ON_STALL");
    fg_settings.is_watched = fg_settings.stall_after_ms || fg_env_is_true("FORKGUARD_WATCH");
    fg_settings_set_mode(variable("FORKGUARD_MODE"));
    read_run();
    fg_copy(fg_settings.out, sizeof fg_settings.out, variable("FORKGUARD_OUT"));
}

bool fg_settings_set_mode(const char *name)
{
    for (size_t mode = 0; mode < FG_COUNT(mode_names); mode++) {
        if (strcmp(name, mode_names[mode]) == 0) {
            fg_settings.mode = (enum fg_mode)mode;
            return true;
        }
    }
    return false;
}

const char *fg_mode_name(enum fg_mode mode)
{
    return mode_names[mode];
}
