#include "hooks/restart.h"

#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "hooks/forking.h"
#include "hooks/lifecycle.h"
#include "hooks/program.h"
#include "hooks/python_hooks.h"
#include "hooks/starts.h"
#include "loader/dynamic.h"
#include "output/live_directory.h"

#define MAX_ANCESTORS 64

/* The ways to join a job. A process may use both. */
enum way {
    BY_MPI,
    BY_GLOO,
    WAY_COUNT
};

/* What a launcher tells a rank about its place. A child with other values has another place. */
static const char *const identity_variables[WAY_COUNT][9] = {
    [BY_MPI] = {"PMIX_NAMESPACE", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_FD",
                "PMI_PORT", "PMI_ID", "SLURM_STEP_ID"},
    [BY_GLOO] = {"HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT", "HOROVOD_RANK"},
};

static struct membership {
    pid_t pid;       /* of the process that joined; its forked children inherit this */
    uint64_t marker; /* names the file that tells later programs so; 0 without a launcher */
    char joined_at[sizeof((struct fg_facts *)0)->values[0]];
} memberships[WAY_COUNT];

static bool variable_is(const char *name, const char *wanted)
{
    const char *value = fg_getenv(name);
    return value && strcmp(value, wanted) == 0;
}

static enum way horovods_way(void)
{
    const char *controller = fg_getenv("HOROVOD_CONTROLLER");
    return controller && (controller[0] | 32) == 'g' ? BY_GLOO : BY_MPI;
}

static bool is_launched(enum way way)
{
    if (way == BY_GLOO)
        return fg_getenv("HOROVOD_GLOO_RENDEZVOUS_PORT");
    /* Open MPI gives a singleton the PMIx variables as it starts. */
    return fg_getenv("OMPI_COMM_WORLD_RANK") || fg_getenv("PMI_FD") || fg_getenv("PMI_PORT") ||
           (fg_getenv("PMIX_RANK") && !variable_is("OMPI_MCA_ess", "singleton"));
}

static uint64_t marker_of(enum way way, pid_t pid, const struct fg_task *task)
{
    uint64_t hash = fg_hash_number(fg_hash_string(FG_HASH_START, fg_process.host), way);
    hash = fg_hash_number(fg_hash_number(hash, (uint64_t)pid), (uint64_t)task->start_ticks);
    for (const char *const *name = identity_variables[way]; *name; name++) {
        const char *value = fg_getenv(*name);
        hash = fg_hash_string(fg_hash_string(hash, *name), value ? value : "");
    }
    return hash;
}

static const char *marker_path(uint64_t marker)
{
    char name[32];
    struct fg_text text = FG_TEXT(name);
    fg_text_add(&text, "joined-");
    fg_text_hex(&text, marker, 16);
    return marker && fg_settings.is_enabled ? fg_live_path(name) : NULL;
}

static void set_markers(bool are_present)
{
    for (enum way way = 0; way < WAY_COUNT; way++) {
        const struct membership *membership = &memberships[way];
        const char *path = membership->pid == fg_pid() ? marker_path(membership->marker) : NULL;
        if (path && are_present)
            fg_create_empty_file(path);
        else if (path)
            syscall(SYS_unlinkat, AT_FDCWD, path, 0);
    }
}

/* This process before an exec, or an ancestor, if it has joined in the same place. Else 0. */
static pid_t find_earlier_member(enum way way)
{
    struct fg_task task;
    struct stat status;
    pid_t pid = fg_pid();
    for (int depth = 0; depth < MAX_ANCESTORS && pid > 0 && fg_task_read(pid, 0, &task); depth++) {
        /* MPICH names the job in no variable, so a job inside a rank can look like that rank. */
        if (fg_starts_with(task.name, "hydra_") || fg_starts_with(task.name, "mpiexec"))
            break;
        const char *path = marker_path(marker_of(way, pid, &task));
        if (path && fg_stat(path, &status))
            return pid;
        pid = task.parent;
    }
    return 0;
}

static void join(enum way way, bool is_on_this_line)
{
    struct membership *membership = &memberships[way];
    struct fg_task task;
    *membership = (struct membership){.pid = fg_pid()};
    if (is_launched(way) && fg_task_read(0, 0, &task))
        membership->marker = marker_of(way, membership->pid, &task);
    const struct fg_frame *where = is_on_this_line ? &fg_blame_now()->where : NULL;
    struct fg_text text = FG_TEXT(membership->joined_at);
    if (where && where->file[0])
        fg_frame_describe(where, &text);
    set_markers(true);
    fg_python_hooks_install();
}

/* MPICH's launcher serves whoever holds this socket, as often as all ranks ask together. */
static bool holds_launchers_socket(void)
{
    const char *number = fg_getenv("PMI_FD");
    struct stat status;
    return number && fg_fstat((int)fg_parse_number(number, NULL), &status) &&
           S_ISSOCK(status.st_mode);
}

static void add_outlook(enum way way, bool has_launcher, struct fg_facts *facts)
{
    const bool readmits_all = way == BY_GLOO || holds_launchers_socket();
    const bool is_only_rank = variable_is(way == BY_GLOO ? "HOROVOD_SIZE" : "PMI_SIZE", "1");
    if (way == BY_GLOO && variable_is("HOROVOD_ELASTIC", "1"))
        facts->conditions |= FG_IF_ELASTIC | FG_IF_UNDECIDED;
    else if (!has_launcher || (readmits_all && is_only_rank))
        facts->conditions |= FG_IF_ALONE | FG_IF_UNDECIDED;
    else if (readmits_all)
        facts->conditions |= FG_IF_READMITS_ALL;
    fg_facts_set(facts, FG_IF_GLOO, way == BY_GLOO);
}

static bool may_start(enum way way, const char *call)
{
    /* Horovod starts MPI from inside its own start, and may start again after a shutdown. */
    if (memberships[way].pid)
        return true;

    struct fg_facts facts = {0};
    struct fg_held held = fg_enter();
    const pid_t earlier = is_launched(way) ? find_earlier_member(way) : 0;
    fg_unlock(held);
    if (earlier) {
        struct fg_text parent = FG_TEXT(facts.values[FG_VALUE_RANK_PID]);
        if (earlier != fg_pid())
            fg_text_number(&parent, earlier);
        fg_facts_set(&facts, FG_IF_SECOND_START, true);
        fg_facts_set(&facts, FG_IF_IN_CHILD, earlier != fg_pid());
        add_outlook(way, true, &facts);
        if (!fg_restart_review(call, &facts))
            return false;
    }
    held = fg_enter();
    join(way, fg_settings.is_enabled);
    fg_unlock(held);
    return true;
}

bool fg_restart_may_start_mpi(const char *call)
{
    return may_start(BY_MPI, call);
}

bool fg_restart_may_start_horovod(const char *call)
{
    return may_start(horovods_way(), call);
}

static bool mpi_says(const char *question)
{
    int (*ask)(int *) = (void *)fg_lookup(question, false);
    int answer = 0;
    return ask && ask(&answer) == 0 && answer;
}

static bool is_horovod_live(void)
{
    for (struct fg_object object = {0}; fg_object_next(&object, false);) {
        bool (*ask)(void) = (void *)fg_object_lookup(&object, "horovod_is_initialized", false);
        if (ask && ask())
            return true;
    }
    return false;
}

void fg_restart_catch_up(void)
{
    if (!fg_settings.is_enabled || !fg_starts_are_possible())
        return;
    bool has_joined[WAY_COUNT] = {[BY_MPI] = mpi_says("PMPI_Initialized")};
    has_joined[horovods_way()] |= is_horovod_live();

    const struct fg_held held = fg_enter();
    struct fg_task task;
    for (enum way way = 0; way < WAY_COUNT; way++) {
        /* A forked child's libraries answer for its parent. */
        if (has_joined[way] && !memberships[way].pid && fg_task_read(0, 0, &task) &&
            !task.is_forked)
            join(way, false);
    }
    set_markers(true); /* The records may have moved. */
    fg_unlock(held);
}

/* The one that matters more, or NULL. */
static const struct membership *own_membership(void)
{
    const struct membership *found = NULL;
    for (enum way way = 0; way < WAY_COUNT; way++) {
        if (memberships[way].pid == fg_pid() && !(found && found->marker))
            found = &memberships[way];
    }
    return found;
}

/* Apart, so that only a restart needs stack for the facts: crash handlers exec on small stacks. */
static __attribute__((noinline)) bool review_exec(const char *call,
                                                  const struct membership *membership, bool is_live)
{
    struct fg_facts facts = {0};
    memcpy(facts.values[FG_VALUE_JOINED_AT], membership->joined_at, sizeof membership->joined_at);
    fg_facts_set(&facts, FG_IF_AFTER_SHUTDOWN, !is_live);
    add_outlook((enum way)(membership - memberships), membership->marker, &facts);
    return fg_restart_review(call, &facts);
}

bool fg_restart_may_exec(const char *call, const char *program, bool searches_path,
                         char *const *arguments)
{
    if (!fg_settings.is_enabled || !program || !fg_is_memory_trusted())
        return true;
    if (fg_process.pid == fg_pid() && !fg_process.is_forked)
        fg_restart_catch_up();
    const struct membership *membership = own_membership();
    if (!membership)
        return true;

    const bool is_live =
        is_horovod_live() || (mpi_says("PMPI_Initialized") && !mpi_says("PMPI_Finalized"));
    struct fg_held held = fg_enter();
    const char *path = fg_program_to_be_run(program, searches_path);
    const bool is_restart = path && (is_live || fg_program_is_this_one(path, arguments));
    fg_unlock(held);
    if (!is_restart)
        return true;

    if (!review_exec(call, membership, is_live))
        return false;
    held = fg_enter();
    set_markers(false); /* The next program's start would be the same news. */
    fg_unlock(held);
    return true;
}

bool fg_restart_has_joined(void)
{
    return own_membership() != NULL;
}

void fg_restart_exec_failed(void)
{
    if (!own_membership())
        return;
    const struct fg_held held = fg_enter();
    set_markers(true);
    fg_unlock(held);
}
