/* What forkguard/_job/shim.py calls, through ctypes. */
#include <string.h>

#include "adapters/adapters.h"
#include "base/process.h"
#include "base/settings.h"
#include "cures/efa_fork_safe.h"
#include "cures/spawn.h"
#include "endings/exceptions.h"
#include "hooks/exit.h"
#include "hooks/forking.h"
#include "hooks/lifecycle.h"
#include "hooks/python_hooks.h"
#include "hooks/unguarded_exec.h"
#include "output/console.h"
#include "output/message.h"
#include "output/records.h"
#include "output/sites.h"
#include "output/unlisted.h"
#include "stacks/thread_dump.h"
#include "threads/deadlock.h"
#include "threads/observer.h"
#include "verdict/allow.h"
#include "verdict/assumption.h"
#include "verdict/evidence.h"
#include "verdict/restart.h"

/* Increase it with any change to these functions: the shim and the package in one job may come from
 * different releases. */
FG_EXPORT int forkguard_interface(void)
{
    return 6;
}

static unsigned configurations;

/* Returns the size needed, which may exceed the buffer's. */
static size_t reply(const struct fg_text *json, char *into, size_t size)
{
    fg_copy(into, size, json->data);
    return json->length + 1;
}

FG_EXPORT size_t forkguard_settings(char *into, size_t size)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    struct fg_text *json = fg_record_begin("settings");
    fg_json_bool(json, "enabled", fg_settings.is_enabled);
    fg_json_bool(json, "interposed", fg_settings.is_interposed);
    fg_json_bool(json, "verbose", fg_settings.is_verbose);
    fg_json_bool(json, "watch", fg_settings.is_watched);
    fg_json_number(json, "stall_after_ms", fg_settings.stall_after_ms);
    fg_json_bool(json, "kill_on_stall", fg_settings.kills_on_stall);
    fg_json_string(json, "mode", fg_mode_name(fg_settings.mode));
    fg_json_string(json, "out", fg_settings.out);
    fg_json_string(json, "run", fg_settings.run);
    fg_record_end(json);
    return reply(json, into, size);
}

FG_EXPORT void forkguard_configure(int is_enabled, const char *mode, const char *out,
                                   const char *run, int is_verbose)
{
    const bool is_moving = strcmp(out, fg_settings.out) != 0;
    if (is_moving || !is_enabled)
        fg_exit_note_leaving();
    const struct fg_held held = fg_enter();
    fg_sites_flush();
    if (is_moving)
        fg_sites_move_to_new_file();
    configurations++;
    fg_settings_set_mode(mode);
    fg_copy(fg_settings.out, sizeof fg_settings.out, out);
    fg_copy(fg_settings.run, sizeof fg_settings.run, run);
    fg_settings.is_verbose = is_verbose;
    fg_settings.is_enabled = is_enabled && fg_is_watching();
    if (fg_settings.is_enabled) {
        if (!fg_settings.is_preloaded) {
            fg_console_remember();
            fg_handlers_adopt();
            fg_records_mark_root();
            if (fg_process.place.rank >= 0 && !fg_process.is_forked)
                fg_records_mark_rank();
        }
        fg_unlisted_exempt();
        fg_records_create_file(false);
        fg_assumption_record();
        fg_python_hooks_install();
        if (!fg_settings.is_preloaded) /* Locks that are taken from here on then name a holder. */
            fg_census_take(false);
    }
    fg_unlock(&held);
    if (fg_settings.is_enabled) {
        fg_adapters_catch_up(FG_FOR_FORKS);
        fg_adapters_catch_up(FG_FOR_RESTARTS);
        fg_restart_rewrite_markers();
        fg_exceptions_watch_late();
    }
}

FG_EXPORT void forkguard_assume(const char *profile)
{
    const struct fg_held held = fg_enter();
    fg_assumption_set(profile);
    fg_assumption_record();
    fg_python_hooks_install();
    fg_unlock(&held);
    if (fg_restart_has_joined())
        fg_assumption_begin_hazard("install()");
}

FG_EXPORT void forkguard_begin_hazard(const char *cause)
{
    fg_assumption_begin_hazard(cause);
}

FG_EXPORT size_t forkguard_check(char *into, size_t size)
{
    static struct fg_facts facts;
    struct fg_hazard hazard;
    fg_adapters_catch_up(FG_FOR_FORKS);
    FG_SCOPED const struct fg_held held = fg_enter();
    fg_hazard_assess(&hazard, true);
    fg_assumption_apply(&hazard);
    hazard.census = fg_census_take(true);
    fg_evidence_collect(&hazard, NULL, &facts);
    struct fg_text *json = fg_record_begin("check");
    fg_hazard_write(&hazard, json);
    fg_facts_write(&facts, json);
    fg_record_end(json);
    return reply(json, into, size);
}

FG_EXPORT size_t forkguard_sites(int only_site, char *into, size_t size)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    return fg_sites_export(only_site, into, size);
}

/* Writes the counts that would otherwise be written later. Returns a number that changes with the
 * settings and with each record, so that the pytest plugin need not look after every test. */
FG_EXPORT int forkguard_flush(void)
{
    if (fg_sites_need_flush()) {
        FG_SCOPED const struct fg_held held = fg_enter();
        fg_sites_flush();
    }
    return (int)((configurations + fg_records_count()) & INT32_MAX);
}

/* 0 if the process is gone. 96 KiB is always enough. */
FG_EXPORT size_t forkguard_dump_threads(int pid, char *into, size_t size)
{
    static char whole[96 * 1024];
    FG_SCOPED const struct fg_held held = fg_enter();
    struct fg_text json = FG_TEXT(whole);
    fg_json_open(&json, NULL, '{');
    fg_deadlock_write_cause(pid, &json);
    if (!fg_thread_dump_write(pid, FG_FULL, 0, &json))
        return 0;
    fg_json_close(&json, '}');
    return reply(&json, into, size);
}

static void (*on_deadlock_record)(const char *line);

static bool end_and_pass_on(struct fg_text *record)
{
    fg_record_end(record);
    on_deadlock_record(record->data);
    return true;
}

/* For `forkguard run`, which is not guarded, and writes and prints the records itself. */
FG_EXPORT void forkguard_look_for_deadlocks(const char *out, const char *run,
                                            void (*on_record)(const char *line))
{
    fg_copy(fg_settings.out, sizeof fg_settings.out, out);
    fg_copy(fg_settings.run, sizeof fg_settings.run, run);
    on_deadlock_record = on_record;
    fg_deadlocks_look(end_and_pass_on, false);
}

FG_EXPORT int forkguard_spawn(const struct fg_spawn_request *request)
{
    struct fg_exec start = {
        .call = "subprocess",
        .arguments = request->arguments,
        .environment = request->environment ? request->environment : environ,
        .makes_child = true,
    };
    for (char *const *path = request->executables; *path && !start.program; path++)
        start.program = fg_exists(*path) ? *path : NULL;
    struct fg_exec_record record;
    fg_exec_begin(&start, &record);
    return fg_spawn(request);
}

FG_EXPORT int forkguard_needs_efa_fork_safe(void)
{
    return fg_efa_fork_safe_is_needed();
}

FG_EXPORT void forkguard_note_efa_fork_safe(void)
{
    fg_efa_fork_safe_report();
}

FG_EXPORT void forkguard_note_served(void)
{
    fg_fork_note_served();
}

/* Prints one line on the job's standard error, prefixed with the rank. */
FG_EXPORT void forkguard_say(const char *line)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    fg_message_line(line);
}

FG_EXPORT void forkguard_allow(int change)
{
    fg_allow_change(change);
}
