#include "hooks/forking.h"

#include <errno.h>
#include <string.h>

#include "base/lock.h"
#include "cures/sigterm.h"
#include "hooks/crash.h"
#include "hooks/fork_failure.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/stack.h"
#include "stalls/call_tracker.h"
#include "stalls/children.h"
#include "verdict/devices.h"

/* Initial-exec: the other models may call malloc at a thread's first access. */
static __thread __attribute__((tls_model("initial-exec"))) struct {
    struct fg_passage passage;
    int16_t accept_depth;
    int16_t outcome;
    uint8_t purpose;
    bool is_spawn_on_cluster;
} thread;

static int accepting_blocks;

static bool is_accepted(void)
{
    /* A native thread cannot enter allow() itself, so a Python thread's block covers it. */
    return thread.accept_depth > 0 || fg_getenv("FORKGUARD_ALLOWED_TEST") ||
           (__atomic_load_n(&accepting_blocks, __ATOMIC_RELAXED) > 0 && !fg_python_own_thread());
}

static struct fg_ruling review(struct fg_call call)
{
    call.is_accepted = is_accepted();
    call.is_spawn_on_cluster = thread.is_spawn_on_cluster;
    return fg_review(&call);
}

static enum fg_purpose take_purpose(void)
{
    const enum fg_purpose purpose = thread.purpose;
    thread.purpose = FG_PURPOSE_UNTOLD;
    return purpose;
}

static void follow(const struct fg_ruling *ruling)
{
    thread.passage.is_reviewed = true;
    thread.passage.reviewed = ruling->reviewed;
    thread.passage.skipped = ruling->skipped;
    thread.passage.child_lacks_pages = ruling->child_lacks_pages;
    thread.passage.site = (int16_t)ruling->site;
}

/* False if the fork is not to be made. */
static bool keep_outcome(const struct fg_ruling *ruling)
{
    thread.outcome = (int16_t)(ruling->action == FG_SPAWNED   ? FG_SPAWN_INSTEAD
                               : ruling->action == FG_REFUSED ? ruling->site
                                                              : 0);
    return !thread.outcome;
}

bool fg_fork_begin(const char *name, void *caller, struct fg_passage *outer)
{
    const bool is_plain_fork = strcmp(name, "fork") == 0;
    *outer = thread.passage;
    if (is_plain_fork && outer->expects_inner_fork) {
        thread.passage.expects_inner_fork = outer->expects_inner_fork = false;
        return true;
    }

    const struct fg_ruling ruling = review(
        (struct fg_call){.name = name, .caller = (uintptr_t)caller, .purpose = take_purpose()});
    if (!keep_outcome(&ruling)) {
        errno = EPERM; /* Not EAGAIN, which callers retry. */
        return false;
    }
    thread.passage = (struct fg_passage){.is_wrapped = true, .expects_inner_fork = !is_plain_fork};
    follow(&ruling);
    return true;
}

FG_RUN_BY_CHILD void fg_fork_end(const struct fg_passage *outer, pid_t child)
{
    fg_children_note_fork(child, thread.passage.site);
    const bool is_inner = outer->is_wrapped && outer->site == thread.passage.site;
    if (child < 0 && errno == ENOMEM && !is_inner)
        fg_fork_failure_no_memory(thread.passage.site);
    thread.passage = *outer;
}

static void review_from_handler(void)
{
    const struct fg_ruling ruling = review((struct fg_call){.name = "fork", .is_too_late = true});
    follow(&ruling);
}

bool fg_before_fabric_handler(int index)
{
    /* Either no wrapper saw this fork, or another thread armed the handler just now. */
    if (!(thread.passage.reviewed & 1u << index))
        review_from_handler();
    return !(thread.passage.skipped & 1u << index);
}

static void before_any_fork(void)
{
    if (!thread.passage.is_reviewed)
        review_from_handler();
}

static FG_RUN_BY_CHILD void in_parent(void)
{
    if (!thread.passage.is_wrapped)
        thread.passage = (struct fg_passage){0};
}

static FG_RUN_BY_CHILD void in_child(void)
{
    fg_lock_forget_holder();
    fg_calls_forget();
    if (thread.passage.child_lacks_pages)
        fg_distrust_memory();
    fg_crash_watch(thread.passage.child_lacks_pages ? fg_site_numbered(thread.passage.site) : NULL);
    if (thread.passage.skipped) {
        fg_sigterm_take_back();
        fg_devices_disown();
    }
    if (accepting_blocks != thread.accept_depth)
        accepting_blocks = thread.accept_depth;
    in_parent();
}

const struct fg_registration fg_own_handlers = {before_any_fork, in_parent, in_child, NULL};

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

bool fg_fork_foresee(void)
{
    const struct fg_ruling ruling =
        review((struct fg_call){.name = "fork", .purpose = thread.purpose});
    fg_fork_exempt(); /* If this Python forks too, that is no news. */
    return keep_outcome(&ruling);
}

int fg_fork_take_outcome(void)
{
    const int outcome = thread.outcome;
    fg_fork_announce(FG_PURPOSE_UNTOLD);
    return outcome;
}

bool fg_restart_review(const char *name, const struct fg_facts *facts)
{
    const struct fg_ruling ruling = review((struct fg_call){.name = name, .restart = facts});
    if (ruling.action != FG_REFUSED)
        return true;
    thread.outcome = (int16_t)ruling.site;
    errno = EPERM;
    return false;
}

void fg_fork_note_served(void)
{
    review((struct fg_call){.name = "os.fork", .purpose = FG_PURPOSE_SERVED});
}

void fg_fork_accept(int change)
{
    thread.accept_depth = (int16_t)(thread.accept_depth + change);
    __atomic_add_fetch(&accepting_blocks, change, __ATOMIC_RELAXED);
}
