#include "hooks/exit.h"

#include <stdlib.h>

#include "adapters/cuda.h"
#include "adapters/job_library.h"
#include "base/command_line.h"
#include "base/process.h"
#include "base/settings.h"
#include "endings/exceptions.h"
#include "endings/reaping.h"
#include "output/enter.h"
#include "output/on_finding.h"
#include "output/records.h"
#include "stacks/native/stack.h"
#include "stacks/python/interpreter.h"
#include "threads/observer.h"
#include "threads/trip.h"

static bool is_python; /* libpython is unloaded before exit() calls us. */

/* A child that ends well was not deadlocked, and may end before an observer looks again. But a
 * DataLoader's worker exits with 0 from its handler of SIGTERM, however stuck it is. */
static void withdraw_deadlock(const struct fg_inheritance *child)
{
    static struct fg_native_stack stack;
    FG_SCOPED const struct fg_held held = fg_enter();
    if (!fg_deadlock_is_claimed(child))
        return;
    fg_native_capture(&stack);
    struct fg_text *record = stack.is_in_signal_handler ? NULL : fg_deadlock_withdraw(child);
    if (record)
        fg_record_commit(record);
}

/* A plain tool may have sandboxed itself so that an open would kill it. Its parent sees its end. */
static bool is_end_of_interest(void)
{
    if (fg_is_in_ray() && !fg_records_are_of_rank()) /* Ray ends its workers with status 1. */
        return false;
    const bool is_in_job =
        (fg_process.place.rank >= 0 && !fg_process.is_forked && fg_has_job_library()) ||
        (is_python && fg_records_are_of_rank());
    return fg_settings.is_enabled && fg_records_are_kept() && !fg_lock_is_held_here() &&
           (is_in_job || fg_has_reaped() || (fg_is_slurm_task() && (is_python || fg_is_shell())));
}

static void record_end(int status)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    struct fg_text *json = fg_record_begin("end");
    fg_json_string(json, "host", fg_process.host);
    fg_json_number(json, "pid", fg_process.pid);
    fg_json_number(json, "status", status & 0xff);
    fg_json_bool(json, "is_chosen", fg_has_chosen_to_exit());
    fg_json_number(json, "children_ended_well", fg_reaping_count_successes());
    fg_record_commit(json);
}

FG_RUN_BY_CHILD void fg_exit_note(int status)
{
    const struct fg_inheritance *child = fg_inheritance_own();
    if (child && !status && fg_uptime_ms() - child->forked_ms > FG_LOOK_INTERVAL_MS &&
        !fg_lock_is_held_here())
        withdraw_deadlock(child);
    if (fg_cuda_note_exit(status) || (fg_pid() == fg_process.pid && is_end_of_interest()))
        record_end(status);
    fg_on_finding_await_own();
}

void fg_exit_note_leaving(void)
{
    if (!fg_settings.is_enabled || !fg_records_are_of_rank() || fg_pid() != fg_process.pid ||
        !fg_records_are_kept() || fg_lock_is_held_here())
        return;
    FG_SCOPED const struct fg_held held = fg_enter();
    fg_record_commit(fg_record_begin("left"));
}

static void on_exit_with(int status, void *unused)
{
    (void)unused;
    fg_exit_note(status);
}

void fg_exit_watch(void)
{
    is_python = fg_python.start;
    on_exit(on_exit_with, NULL);
}
