#include "endings/reaping.h"

#include <errno.h>
#include <signal.h>
#include <string.h>

#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "output/enter.h"
#include "output/records.h"
#include "output/sites.h"

#define MOST_RECORDED_DEATHS 64
#define MOST_RECORDED_STOPS 256

/* Each has its own limit, so that a script's failed commands cannot crowd out a crash. */
enum outcome {
    FAILED,
    STOPPED,
    KILLED,
    OUTCOME_COUNT
};

/* One struct, because every page that a parent writes after a fork is copied. */
static struct {
    pid_t owner; /* of the counts, which a forked child inherits */
    int64_t successes;
    unsigned recorded[OUTCOME_COUNT];
    unsigned fork_count, stop_count;
    struct {
        pid_t pid;
        int site;
    } forks[256];
} children FG_WRITTEN_AT_FORK(2);

/* The children that this process has told to stop, as a launcher does after the first failure. */
static pid_t stopped[256];

static struct death {
    pid_t parent, pid;
    int signal;
    int64_t at_ms;
} deaths[4];
static unsigned death_count;

FG_RUN_BY_CHILD void fg_reaping_note_fork(pid_t child, int site)
{
    if (child <= 0)
        return;
    const unsigned index =
        __atomic_fetch_add(&children.fork_count, 1, __ATOMIC_RELAXED) % FG_COUNT(children.forks);
    children.forks[index].pid = child;
    children.forks[index].site = site;
}

static pid_t *find_stopped(pid_t child)
{
    for (size_t i = 0; i < children.stop_count && i < FG_COUNT(stopped); i++) {
        if (stopped[i] == child)
            return &stopped[i];
    }
    return NULL;
}

/* MPICH's launcher also sends SIGKILL to the rank whose death it has just noticed. */
static __attribute__((noinline)) bool is_living_child(pid_t pid)
{
    struct fg_task task;
    if (!fg_task_read(pid, 0, &task))
        return !fg_task_read(fg_pid(), 0, &task); /* /proc may be of another PID namespace. */
    return task.parent == fg_pid() && !task.is_exiting && task.state != 'Z';
}

/* Open MPI never reaps the ranks that it stops, so this has a record of its own. */
static void record_stop(pid_t child)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    stopped[children.stop_count++ % FG_COUNT(stopped)] = child;
    if (children.stop_count > MOST_RECORDED_STOPS)
        return;
    struct fg_text *json = fg_record_begin("stop");
    fg_json_number(json, "pid", child);
    fg_record_commit(json);
}

void fg_reaping_note_signal(pid_t target, int number)
{
    const bool is_stop = number == SIGTERM || number == SIGKILL || number == SIGINT;
    const pid_t child = target < 0 ? -target : target;
    /* The pid is checked first, because a vfork child must not write the lock. */
    if (!is_stop || child <= 1 || !fg_records_are_kept() || fg_pid() != fg_process.pid)
        return;
    const int caller_errno = errno;
    if (!find_stopped(child) && !fg_lock_is_held_here() && is_living_child(child))
        record_stop(child);
    errno = caller_errno;
}

static void record_end(pid_t child, int signal, int status, bool was_stopped)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    if (signal)
        deaths[death_count++ % FG_COUNT(deaths)] =
            (struct death){fg_process.pid, child, signal, fg_uptime_ms()};
    const enum outcome outcome = was_stopped || signal == SIGTERM ? STOPPED
                                 : signal                         ? KILLED
                                                                  : FAILED;
    /* Healthy scripts have the other two all the time, so they are not worth a new file. */
    if ((outcome != KILLED && !fg_records_are_kept()) ||
        children.recorded[outcome]++ >= MOST_RECORDED_DEATHS)
        return;
    struct fg_text *json = fg_record_begin("death");
    fg_json_number(json, "pid", child);
    fg_json_number(json, "signal", signal);
    fg_json_number(json, "status", status);
    fg_reaping_write_origin(child, json);
    fg_record_commit(json);
}

void fg_reaping_note_end(pid_t child, int signal, int status)
{
    const pid_t pid = fg_pid();
    if (children.owner != pid) {
        children.owner = pid;
        children.successes = 0;
        memset(children.recorded, 0, sizeof children.recorded);
    }
    pid_t *stop = find_stopped(child);
    if (stop)
        *stop = 0;
    if (!signal && !status)
        __atomic_add_fetch(&children.successes, 1, __ATOMIC_RELAXED);
    else if (signal != SIGPIPE && !fg_lock_is_held_here())
        record_end(child, signal, status, stop);
}

bool fg_has_reaped(void)
{
    return children.owner == fg_process.pid;
}

int64_t fg_reaping_count_successes(void)
{
    return fg_has_reaped() ? children.successes : 0;
}

void fg_reaping_write_origin(pid_t child, struct fg_text *json)
{
    for (size_t i = 0; i < children.fork_count && i < FG_COUNT(children.forks); i++) {
        const struct fg_site *site =
            children.forks[i].pid == child ? fg_site_numbered(children.forks[i].site) : NULL;
        if (site && site->details) {
            fg_json_string(json, "forked_at", site->details->at);
            fg_json_string(json, "through", site->details->route.text);
            return;
        }
    }
}

void fg_reaping_write_deaths(struct fg_text *json)
{
    fg_json_open(json, "deaths", '[');
    for (const struct death *death = deaths; death < deaths + FG_COUNT(deaths); death++) {
        if (death->parent != fg_process.pid)
            continue;
        fg_json_open(json, NULL, '{');
        fg_json_number(json, "pid", death->pid);
        fg_json_number(json, "signal", death->signal);
        fg_reaping_write_origin(death->pid, json);
        fg_json_number(json, "ago_ms", fg_uptime_ms() - death->at_ms);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}
