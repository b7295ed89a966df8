#include "hooks/lifecycle.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "adapters/horovod.h"
#include "adapters/mpi_calls.h"
#include "adapters/mpi_groups.h"
#include "base/own_command.h"
#include "base/process.h"
#include "base/settings.h"
#include "cures/precaution.h"
#include "hooks/forking.h"
#include "hooks/python_hooks.h"
#include "hooks/python_path.h"
#include "hooks/starts.h"
#include "loader/attach.h"
#include "loader/dynamic.h"
#include "loader/real.h"
#include "output/console.h"
#include "output/records.h"
#include "output/sites.h"
#include "output/unlisted.h"
#include "stacks/python/interpreter.h"
#include "stalls/watchdog.h"

static bool is_resolved, is_started, is_watching, is_lead, has_job_library;
static pid_t rank_leader;

/* The loader appends, so an unchanged last object means that there is nothing new to look at. */
static uintptr_t last_object_seen;

bool fg_is_watching(void)
{
    return is_watching;
}

bool fg_is_rank_leader(void)
{
    return rank_leader == fg_pid();
}

bool fg_has_job_library(void)
{
    return has_job_library;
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

static void start_recording(const struct fg_object *before_new)
{
    for (struct fg_object object = *before_new; fg_object_next(&object, true);) {
        fg_mpi_calls_consider(&object, before_new);
        fg_horovod_consider(&object, before_new);
    }
}

static bool is_framework(const char *path)
{
    const char *name = fg_basename(path);
    return fg_starts_with(name, "libtorch_python") || fg_starts_with(name, "libtensorflow");
}

/* Tells a rank's own program from the scripts and tools around it. */
static void note_job_library(const char *path)
{
    const char *name = fg_basename(path);
    const bool is_mpi = fg_starts_with(name, "libmpi.so") || fg_starts_with(name, "libmpi_") ||
                        fg_starts_with(name, "libmpich");
    if (has_job_library || !(is_mpi || is_framework(path)))
        return;
    has_job_library = true;
    if (!fg_settings.is_enabled || fg_process.place.rank < 0)
        return;
    struct fg_text *json = fg_record_begin("library");
    fg_json_string(json, "name", name);
    fg_record_end(json);
    fg_records_append(json->data, json->length);
}

static void take_in_new_objects(void)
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
        fg_python_consider(&object);
        if (is_watching) /* python_path.c sees to what the program starts with. */
            fg_python_path_consider(&object);
    }
    for (struct fg_object object = before_new; fg_object_next(&object, true);) {
        has_new_fabric |=
            fg_fabric_note_loaded(&object, (const char *)object.name, predates_install);
        fg_python_hooks_consider(&object, (const char *)object.name);
        has_new_framework |= is_framework((const char *)object.name);
        note_job_library((const char *)object.name);
        fg_starts_consider(&object, &before_new);
    }
    if (has_new_fabric || fg_starts_are_possible() || fg_settings.is_watched)
        fg_python_hooks_install();
    if (fg_settings.stall_after_ms)
        start_recording(&before_new);
    last_object_seen = last;
    fg_unlock(held);
    fg_horovod_prepare();
    if (has_new_fabric || has_new_framework)
        fg_python_hooks_request();
}

/* After `forkguard env` and under pytest, no shim has seen the parent. Each command then leads, and
 * a script may run any number of them. */
static void find_standing(void)
{
    const char *lineage = fg_getenv("FORKGUARD_LINEAGE");
    const bool is_first = !lineage || !lineage[strspn(lineage, "0")];
    const bool is_one_of_many = fg_getenv("FORKGUARD_FROM_FILES") || fg_getenv("FORKGUARD_TAG");
    is_lead = fg_rank_claim_lead();
    if (!is_lead)
        return;
    const struct fg_held held = fg_enter();
    const bool is_new_rank = !is_first && fg_process.place.rank >= 0;
    if (is_new_rank || !is_one_of_many) {
        fg_unlisted_exempt();
        rank_leader = fg_process.place.rank >= 0 ? fg_process.pid : 0;
    }
    if (is_first)
        fg_records_mark_command();
    fg_unlock(held);
}

static void start_watching(void)
{
    int (*register_atfork)(fg_handler, fg_handler, fg_handler, void *) =
        fg_real(FG_REAL_REGISTER_ATFORK);
    if (register_atfork)
        register_atfork(fg_own_handlers.prepare, fg_own_handlers.parent, fg_own_handlers.child,
                        NULL);

    fg_console_remember();
    const bool is_in_job = fg_settings.is_preloaded && !fg_is_own_command();
    if (is_in_job) {
        fg_settings_from_environment();
        find_standing();
    }
    take_in_new_objects();
    is_watching = true;
    fg_settings.is_interposed = fg_settings.is_preloaded || fg_attach();

    /* A build may start a million small tools. They get a file only if they fork. */
    if (is_lead || (is_in_job && fg_python.start)) {
        const struct fg_held held = fg_enter();
        fg_records_announce(!fg_unlisted_may_list(0));
        fg_unlock(held);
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

    /* A sanitizer's runtime gets here before libc has even set environ. */
    if (environ || !fg_settings.is_preloaded) {
        is_started = true;
        if (!fg_settings.is_preloaded || !fg_settings_are_disabled())
            start_watching();
    }
    errno = caller_errno;
}

static __attribute__((constructor)) void before_main(void)
{
    fg_start();
    if (fg_settings.is_enabled && fg_settings.mode == FG_MODE_FIX)
        fg_precaution_take();
    if (fg_settings.is_watched && (fg_python.start || fg_lookup("PMPI_Init", true)))
        fg_watchdog_start_with_program(is_lead);
}

void fg_watch_late(void)
{
    const struct fg_held held = fg_enter();
    if (fg_settings.is_watched)
        fg_python_hooks_install();
    if (fg_settings.stall_after_ms)
        start_recording(&(struct fg_object){0});
    fg_unlock(held);
    if (fg_settings.stall_after_ms) {
        fg_horovod_prepare();
        fg_mpi_groups_begin();
    }
    fg_watchdog_start();
}

void fg_library_arrived(void)
{
    fg_start();
    if (is_watching)
        take_in_new_objects();
}

void fg_library_leaving(void *library)
{
    if (!is_watching || !library)
        return;
    const uintptr_t address = (uintptr_t)library;
    const struct fg_held held = fg_lock();
    fg_handlers_remove(library);
    fg_fabric_note_unloaded(address);
    if (address >= fg_python.start && address < fg_python.end)
        fg_python_forget();
    fg_objects_changed();
    last_object_seen = 0;
    fg_unlock(held);
}

__attribute__((destructor)) FG_RUN_BY_CHILD void fg_process_ending(void)
{
    if (!(fg_sites_are_behind() || fg_records_are_temporary()) || fg_process.pid != fg_pid())
        return;
    const struct fg_held held = fg_lock();
    fg_sites_flush();
    fg_records_remove_temporary();
    fg_unlock(held);
}
