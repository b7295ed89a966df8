#include "verdict/restart.h"

#include <fcntl.h>

#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "output/enter.h"
#include "output/live_directory.h"
#include "stacks/blame.h"
#include "verdict/exec_target.h"
#include "verdict/review.h"

#define MAX_ANCESTORS 64

/* One for each rendezvous that this process has used. A forked child inherits them. */
static struct membership {
    const struct fg_rendezvous *rendezvous; /* NULL in a free entry */
    pid_t pid;                              /* of the process that joined */
    /* Names an empty file in the live directory, which tells a later program that this rank has
     * joined. 0 without a launcher. */
    uint64_t marker;
    char joined_at[sizeof((struct fg_facts *)0)->values[0]];
} memberships[4];

#define MEMBERSHIPS_END (memberships + FG_COUNT(memberships))

/* The entry of this rendezvous, or else a free one, whose pid is 0. */
static struct membership *membership_of(const struct fg_rendezvous *rendezvous)
{
    struct membership *entry = memberships;
    while (entry->rendezvous && entry->rendezvous != rendezvous && entry + 1 < MEMBERSHIPS_END)
        entry++;
    return entry;
}

/* Prefers a membership with a launcher, since a restart does more harm there. NULL for none. */
static const struct membership *own_membership(void)
{
    const struct membership *found = NULL;
    for (const struct membership *entry = memberships; entry < MEMBERSHIPS_END; entry++) {
        if (entry->pid && entry->pid == fg_pid() && !(found && found->marker))
            found = entry;
    }
    return found;
}

static uint64_t marker_of(const struct fg_rendezvous *rendezvous, pid_t pid,
                          const struct fg_task *task)
{
    uint64_t hash = fg_hash_string(FG_HASH_START, fg_process.host);
    hash = fg_hash_number(fg_hash_number(hash, (uint64_t)pid), (uint64_t)task->start_ticks);
    char name[48];
    for (const char *names = rendezvous->identity_variables;
         fg_next_word(&names, name, sizeof name);)
        hash = fg_hash_string(fg_hash_string(hash, name), fg_getenv(name) ?: "");
    return hash;
}

static const char *marker_path(uint64_t marker)
{
    char name[32];
    FG_FORMAT(name, "joined-%016lx", marker);
    return marker && fg_settings.is_enabled ? fg_live_path(name) : NULL;
}

static void set_markers(bool are_present)
{
    for (const struct membership *entry = memberships; entry < MEMBERSHIPS_END; entry++) {
        const char *path = entry->pid == fg_process.pid ? marker_path(entry->marker) : NULL;
        if (path && are_present)
            fg_create_empty_file(path);
        else if (path)
            syscall(SYS_unlinkat, AT_FDCWD, path, 0);
    }
}

static void lock_and_set_markers(bool are_present)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    set_markers(are_present);
}

/* The pid that has already joined as this rank: ours before an exec, or an ancestor's. Else 0. */
static pid_t find_earlier_member(const struct fg_rendezvous *rendezvous)
{
    struct fg_task task;
    pid_t pid = fg_pid();
    for (int depth = 0; depth < MAX_ANCESTORS && pid > 0 && fg_task_read(pid, 0, &task); depth++) {
        /* MPICH has no variable for the job's id, so a rank of a nested job looks like the rank
         * that launched it. Stop at the nested launcher. */
        if (fg_starts_with(task.name, "hydra_") || fg_starts_with(task.name, "mpiexec"))
            break;
        const char *path = marker_path(marker_of(rendezvous, pid, &task));
        if (path && fg_exists(path))
            return pid;
        pid = task.parent;
    }
    return 0;
}

static void join(const struct fg_rendezvous *rendezvous, bool is_on_this_line)
{
    struct membership *membership = membership_of(rendezvous);
    struct fg_task task;
    *membership = (struct membership){.rendezvous = rendezvous, .pid = fg_process.pid};
    if (rendezvous->has_launcher() && fg_task_read(0, 0, &task))
        membership->marker = marker_of(rendezvous, membership->pid, &task);
    struct fg_text text = FG_TEXT(membership->joined_at);
    const struct fg_frame *where = is_on_this_line ? &fg_blame_now()->where : NULL;
    if (where && where->file[0])
        fg_frame_describe(where, &text);
    set_markers(true);
}

/* Returns the site's number if the restart is refused, else 0. */
static int review(const char *call, const struct fg_facts *facts)
{
    const struct fg_decision decision =
        fg_review(&(struct fg_attempt){.name = call, .restart = facts});
    return decision.action == FG_REFUSED ? decision.site : 0;
}

bool fg_restart_review_start(const struct fg_rendezvous *rendezvous, const char *call)
{
    /* Starts may nest, as when Horovod starts MPI, and may be repeated after a shutdown. */
    if (membership_of(rendezvous)->pid)
        return true;

    struct fg_held held = fg_enter();
    const pid_t earlier = rendezvous->has_launcher() ? find_earlier_member(rendezvous) : 0;
    fg_unlock(&held);
    if (earlier) {
        struct fg_facts facts = {.conditions =
                                     FG_IF_SECOND_START | rendezvous->restart_conditions(true)};
        if (earlier != held.pid) {
            FG_FORMAT(facts.values[FG_VALUE_RANK_PID], "%d", earlier);
            facts.conditions |= FG_IF_IN_CHILD;
        }
        if (review(call, &facts))
            return false;
    }
    held = fg_enter();
    join(rendezvous, fg_settings.is_enabled);
    fg_unlock(&held);
    return true;
}

void fg_restart_note_started(const struct fg_rendezvous *rendezvous)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    struct fg_task task;
    /* In a forked child, the library reports its parent's start. */
    if (!membership_of(rendezvous)->pid && fg_task_read(0, 0, &task) && !task.is_forked)
        join(rendezvous, false);
}

bool fg_restart_has_joined(void)
{
    return own_membership() != NULL;
}

/* Not inlined: fg_facts is large, and crash handlers call exec on a small stack. */
static __attribute__((noinline)) int review_exec(const char *call, bool is_running)
{
    const struct membership *membership = own_membership();
    struct fg_facts facts = {.conditions =
                                 membership->rendezvous->restart_conditions(membership->marker)};
    fg_facts_set_value(&facts, FG_VALUE_JOINED_AT, membership->joined_at);
    fg_facts_set(&facts, FG_IF_AFTER_SHUTDOWN, !is_running);
    return review(call, &facts);
}

int fg_restart_review_exec(const char *call, const char *program, bool searches_path,
                           char *const *arguments, bool is_running)
{
    const struct fg_held held = fg_enter();
    set_markers(true); /* A change of user may have moved the live directory. */
    const char *path = fg_exec_target_resolve(program, searches_path);
    const bool is_restart = path && (is_running || fg_exec_target_is_this_program(path, arguments));
    fg_unlock(&held);
    if (!is_restart)
        return 0;

    const int refused_site = review_exec(call, is_running);
    if (!refused_site) /* Otherwise the next program's start would report this restart again. */
        lock_and_set_markers(false);
    return refused_site;
}

void fg_restart_rewrite_markers(void)
{
    if (own_membership())
        lock_and_set_markers(true);
}
