#include "hooks/forking.h"

#include <errno.h>
#include <string.h>

#include "adapters/adapters.h"
#include "base/lock.h"
#include "base/settings.h"
#include "cures/child_variables.h"
#include "cures/sigterm.h"
#include "endings/reaping.h"
#include "hooks/crash.h"
#include "hooks/fork_failure.h"
#include "hooks/python_hooks.h"
#include "stalls/calls/tracker.h"
#include "threads/inheritance.h"
#include "verdict/allow.h"
#include "verdict/devices.h"

static FG_THREAD_LOCAL struct {
    struct fg_fork_state fork;
    int16_t outcome;
    uint8_t purpose;
    bool is_spawn_on_cluster;
} thread;

static struct fg_decision review(struct fg_attempt call)
{
    call.is_spawn_on_cluster = thread.is_spawn_on_cluster;
    const struct fg_decision decision = fg_review(&call);
    /* Verbs may be linked into a library that we do not know. */
    if (decision.is_new_site && decision.is_dangerous) {
        FG_SCOPED const struct fg_held held = fg_lock();
        fg_python_hooks_install();
    }
    return decision;
}

static enum fg_purpose take_purpose(void)
{
    const enum fg_purpose purpose = thread.purpose;
    thread.purpose = FG_PURPOSE_UNKNOWN;
    return purpose;
}

static void apply_decision(const struct fg_decision *decision)
{
    thread.fork.is_reviewed = !decision->is_postponed;
    thread.fork.is_armed = decision->is_armed && !decision->is_postponed;
    thread.fork.reviewed = decision->reviewed;
    thread.fork.skipped = decision->skipped;
    thread.fork.child_lacks_pages = decision->child_lacks_pages;
    thread.fork.site = (int16_t)decision->site;
    if (thread.fork.is_armed)
        fg_adapters_before_fork();
}

/* False if the fork must not go ahead. */
static bool store_outcome(const struct fg_decision *decision)
{
    thread.outcome = (int16_t)(decision->action == FG_SPAWNED   ? FG_SPAWN_INSTEAD
                               : decision->action == FG_REFUSED ? decision->site
                                                                : 0);
    return !thread.outcome;
}

bool fg_fork_begin(const char *name, uintptr_t caller, struct fg_fork_state *outer)
{
    const bool is_plain_fork = strcmp(name, "fork") == 0;
    *outer = thread.fork;
    if (is_plain_fork && outer->expects_inner_fork) {
        thread.fork.expects_inner_fork = outer->expects_inner_fork = false;
        return true;
    }

    const enum fg_purpose purpose = take_purpose();
    const struct fg_decision decision = review((struct fg_attempt){
        .name = name, .caller = caller, .purpose = purpose, .may_postpone = true});
    if (!store_outcome(&decision)) {
        errno = EPERM; /* Not EAGAIN, which callers retry. */
        return false;
    }
    thread.fork = (struct fg_fork_state){.is_wrapped = true,
                                         .expects_inner_fork = !is_plain_fork,
                                         .purpose = (uint8_t)purpose,
                                         .name = name,
                                         .caller = caller};
    apply_decision(&decision);
    return true;
}

FG_RUN_BY_CHILD void fg_fork_end(const struct fg_fork_state *outer, pid_t child)
{
    fg_reaping_note_fork(child, thread.fork.site);
    const bool is_inner = outer->is_wrapped && outer->site == thread.fork.site;
    if (child < 0 && errno == ENOMEM && !is_inner)
        fg_fork_failure_no_memory(thread.fork.site);
    thread.fork = *outer;
}

static void review_from_handler(void)
{
    const struct fg_decision decision =
        review((struct fg_attempt){.name = thread.fork.name ?: "fork",
                                   .caller = thread.fork.caller,
                                   .purpose = thread.fork.purpose,
                                   .is_too_late = true});
    apply_decision(&decision);
}

static bool should_run_fabric_handler(int index)
{
    /* Either no wrapper saw this fork, or another thread armed the handler just now. */
    if (!(thread.fork.reviewed & 1u << index))
        review_from_handler();
    return !(thread.fork.skipped & 1u << index);
}

static void before_any_fork(void)
{
    if (!thread.fork.is_reviewed)
        review_from_handler();
}

static FG_RUN_BY_CHILD void in_parent(void)
{
    if (!thread.fork.is_wrapped)
        thread.fork = (struct fg_fork_state){0};
}

static FG_RUN_BY_CHILD void inherit_runtimes(void)
{
    fg_inheritance_begin(fg_site_numbered(thread.fork.site));
    fg_adapters_in_child();
    if (fg_settings.mode == FG_MODE_FIX)
        fg_child_variables_apply();
}

static FG_RUN_BY_CHILD void in_child(void)
{
    fg_lock_forget_holder();
    fg_own_thread_id_forget();
    fg_calls_forget();
    if (thread.fork.child_lacks_pages)
        fg_distrust_memory();
    fg_crash_watch(thread.fork.child_lacks_pages ? fg_site_numbered(thread.fork.site) : NULL);
    if (thread.fork.skipped) {
        fg_sigterm_restore();
        fg_devices_disconnect();
    }
    if (thread.fork.is_armed)
        inherit_runtimes();
    fg_allow_reset_in_child();
    in_parent();
}

void fg_forking_start(void)
{
    static const struct fg_registration own = {before_any_fork, in_parent, in_child, NULL};
    fg_handlers_start(&own, should_run_fabric_handler);
}

void fg_fork_announce(enum fg_purpose purpose)
{
    thread.purpose = (uint8_t)purpose;
    thread.outcome = 0;
    thread.is_spawn_on_cluster = false;
}

void fg_fork_exempt(void)
{
    thread.is_spawn_on_cluster = true;
}

bool fg_fork_review_assumed(void)
{
    const struct fg_decision decision =
        review((struct fg_attempt){.name = "fork", .purpose = thread.purpose});
    fg_fork_exempt(); /* If this Python forks too, do not count that fork again. */
    return store_outcome(&decision);
}

int fg_fork_take_outcome(void)
{
    const int outcome = thread.outcome;
    fg_fork_announce(FG_PURPOSE_UNKNOWN);
    return outcome;
}

void fg_fork_note_refused_exec(int site)
{
    thread.outcome = (int16_t)site;
}

void fg_fork_note_served(void)
{
    review((struct fg_attempt){.name = "os.fork", .purpose = FG_PURPOSE_SERVED});
}
