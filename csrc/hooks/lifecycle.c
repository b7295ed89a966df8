#include "hooks/lifecycle.h"

#include <errno.h>
#include <string.h>

#include "adapters/adapters.h"
#include "adapters/cuda.h"
#include "adapters/job_library.h"
#include "base/command_line.h"
#include "base/process.h"
#include "base/settings.h"
#include "cures/efa_fork_safe.h"
#include "hooks/exit.h"
#include "hooks/forking.h"
#include "hooks/python_hooks.h"
#include "hooks/python_path.h"
#include "loader/attach.h"
#include "loader/dynamic.h"
#include "loader/real.h"
#include "output/console.h"
#include "output/records.h"
#include "output/sites.h"
#include "output/unlisted.h"
#include "stacks/python/interpreter.h"
#include "stalls/libc_calls.h"
#include "stalls/watchdog.h"
#include "verdict/assumption.h"
#include "verdict/dontfork.h"

static bool is_resolved, is_started, is_watching, is_lead;
static bool has_loaded_fabric; /* If not, exit skips the fabric's tables and their page faults. */
static pid_t rank_leader;

/* The loader appends to its list, so if the last object is the same, nothing new was loaded. */
static uintptr_t last_object_seen;

bool fg_is_watching(void)
{
    return is_watching;
}

bool fg_is_rank_leader(void)
{
    return rank_leader == fg_pid();
}

/* Sets "before_new" to the object seen last, if it is still there. False if nothing follows it. */
static bool find_new_objects(struct fg_object *before_new, uintptr_t *last)
{
    for (struct fg_object object = {0}; fg_object_next(&object, true);) {
        if (object.dynamic == last_object_seen)
            *before_new = object;
        *last = object.dynamic;
    }
    return *last != last_object_seen;
}

/* The hooks cost a scan of Python's data, so they wait until a fork or an exec might be stopped. */
static void install_python_hooks_if_useful(void)
{
    if (has_loaded_fabric || fg_adapters_can_join_job() || fg_settings.profile_name ||
        fg_settings.is_watched || fg_cuda_is_loaded())
        fg_python_hooks_install();
}

static void scan_new_objects(void)
{
    struct fg_object before_new = {0};
    uintptr_t last = 0;
    if (!find_new_objects(&before_new, &last))
        return;

    const bool predates_install = !is_watching && !fg_settings.is_preloaded;
    bool has_new_fabric = false, has_new_framework = false;
    const struct fg_held held = fg_enter();
    fg_objects_changed();
    for (struct fg_object object = before_new; fg_object_next(&object, true);) {
        fg_python_note_loaded(&object);
        if (is_watching) /* python_path.c handles the objects loaded at start. */
            fg_python_path_attach(&object);
    }
    for (struct fg_object object = before_new; fg_object_next(&object, true);) {
        const char *path = (const char *)object.name;
        struct fg_fabric_copy *fabric = fg_fabric_note_loaded(&object, path, predates_install);
        if (fabric)
            fg_dontfork_hook(fabric, predates_install);
        has_new_fabric |= fabric != NULL;
        has_new_framework |= fg_job_library_note_loaded(path);
        fg_python_hooks_attach(&object, path);
    }
    has_loaded_fabric |= has_new_fabric;
    fg_adapters_attach(&before_new);
    if (fg_settings.is_watched && (fg_python.start || fg_adapters_can_join_job()))
        fg_libc_calls_divert(); /* This process may get a watchdog. */
    install_python_hooks_if_useful();
    last_object_seen = last;
    fg_unlock(&held);
    fg_adapters_after_attach();
    if (has_new_fabric || has_new_framework)
        fg_python_hooks_request();
}

/* Finds out whether this process is the guarded command or a rank. Those always get a record file,
 * except after `forkguard env` and under pytest: there every command looks like the first process
 * of a run, and a script may run any number of them. */
static void detect_role(void)
{
    const char *lineage = fg_getenv("FORKGUARD_LINEAGE");
    const bool is_first = !lineage || !lineage[strspn(lineage, "0")];
    const bool is_one_of_many = fg_getenv("FORKGUARD_FROM_FILES") || fg_getenv("FORKGUARD_TAG");
    is_lead = fg_rank_claim_lead();
    if (!is_lead)
        return;
    FG_SCOPED const struct fg_held held = fg_enter();
    const bool is_new_rank = !is_first && fg_process.place.rank >= 0;
    if (is_new_rank || !is_one_of_many) {
        fg_unlisted_exempt();
        rank_leader = fg_process.place.rank >= 0 ? fg_process.pid : 0;
    }
    if (is_first)
        fg_records_mark_command();
    if ((is_first && !is_one_of_many) || fg_is_slurm_task())
        fg_records_mark_root();
    if (fg_process.place.rank >= 0)
        fg_records_mark_rank();
}

static void start_watching(void)
{
    fg_forking_start();
    fg_console_remember();
    const bool is_in_job = fg_settings.is_preloaded && !fg_is_own_command();
    if (is_in_job) {
        fg_settings_from_environment();
        const char *profile = fg_getenv("FORKGUARD_ASSUMED");
        if (profile)
            fg_assumption_set(profile);
        detect_role();
    }
    scan_new_objects();
    is_watching = true;
    fg_settings.is_interposed = fg_settings.is_preloaded || fg_attach();

    /* A build may start a million small tools. They get a file only if they fork. */
    if (is_lead || (is_in_job && fg_python.start)) {
        FG_SCOPED const struct fg_held held = fg_enter();
        fg_records_create_file(!fg_unlisted_may_list(0));
    }
}

void fg_start(void)
{
    if (is_started)
        return;
    const int caller_errno = errno;
    if (!is_resolved)
        fg_settings.is_preloaded = fg_real_resolve();
    is_resolved = true;

    /* A sanitizer's runtime gets here before libc has set environ. */
    if (environ || !fg_settings.is_preloaded) {
        is_started = true;
        if (!fg_settings.is_preloaded || !fg_env_is_true("FORKGUARD_DISABLE"))
            start_watching();
    }
    errno = caller_errno;
}

static __attribute__((constructor)) void before_main(void)
{
    fg_start();
    if (is_watching)
        fg_exit_watch();
    if (fg_settings.is_enabled && fg_settings.mode == FG_MODE_FIX)
        fg_efa_fork_safe_apply();
    if (fg_settings.stall_after_ms && fg_python.start) {
        const struct fg_rank place = fg_rank_from_lightning();
        fg_watchdog_set_rank_if_unknown(place.rank, place.world_size);
    }
    if (fg_settings.is_watched &&
        (fg_python.start || fg_lookup("PMPI_Init", true) || fg_lookup("ncclAllReduce", true)))
        fg_watchdog_start_with_program(is_lead);
}

void fg_watch_late(void)
{
    const struct fg_held held = fg_enter();
    install_python_hooks_if_useful();
    if (fg_settings.stall_after_ms)
        fg_adapters_attach(&(struct fg_object){0});
    fg_unlock(&held);
    if (fg_settings.stall_after_ms) {
        fg_adapters_after_attach();
        fg_adapters_catch_up(FG_FOR_STALLS);
    }
    fg_watchdog_start();
}

void fg_on_library_load(void)
{
    fg_start();
    if (is_watching)
        scan_new_objects();
}

void fg_on_library_unload(void *library)
{
    if (!is_watching || !library)
        return;
    const uintptr_t address = (uintptr_t)library;
    FG_SCOPED const struct fg_held held = fg_lock();
    fg_handlers_remove(library);
    if (has_loaded_fabric) {
        fg_dontfork_callers_forget();
        fg_fabric_note_unloaded(address);
    }
    if (address >= fg_python.start && address < fg_python.end)
        fg_python_forget();
    fg_objects_changed();
    last_object_seen = 0;
}

__attribute__((destructor)) FG_RUN_BY_CHILD void fg_process_ending(void)
{
    /* The pid is checked before locking, because a vfork child must not write the lock. */
    if (!(fg_sites_need_flush() || fg_records_are_temporary()) || fg_process.pid != fg_pid())
        return;
    FG_SCOPED const struct fg_held held = fg_lock();
    fg_sites_flush();
    fg_records_remove_temporary();
}
