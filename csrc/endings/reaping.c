#include "endings/reaping.h"

#include <errno.h>
#include <signal.h>

#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "output/enter.h"
#include "output/records.h"
#include "output/sites.h"

/* Each has its own limit, so that a script's failed commands cannot crowd out a crash. */
enum outcome {
    FAILED,
    STOPPED,
    KILLED,
    OUTCOME_COUNT
};
static const unsigned most_recorded[OUTCOME_COUNT] = {64, 256, 64};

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
static struct stop {
    pid_t pid;
    int64_t time_us;
} stops[256];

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

static struct stop *stop_of(pid_t child)
{
    for (size_t i = 0; i < children.stop_count && i < FG_COUNT(stops); i++) {
        if (stops[i].pid == child)
            return &stops[i];
    }
    return NULL;
}

/* MPICH's launcher also sends SIGKILL to the rank whose death it has just noticed. */
static __attribute__((noinline)) bool is_living_child(pid_t pid)
{
    struct fg_task task;
    return !fg_task_read(pid, 0, &task) ||
           (task.parent == fg_pid() && !task.is_exiting && task.state != 'Z');
}

void fg_reaping_note_signal(pid_t target, int number)
{
    const bool is_stop = number == SIGTERM || number == SIGKILL || number == SIGINT;
    if (!is_stop || (target >= -1 && target <= 0))
        return;
    const int caller_errno = errno;
    const pid_t child = target < 0 ? -target : target;
    if (!stop_of(child) && is_living_child(child)) {
        const unsigned index = __atomic_fetch_add(&children.stop_count, 1, __ATOMIC_RELAXED);
        stops[index % FG_COUNT(stops)] = (struct stop){child, fg_now_microseconds()};
    }
    errno = caller_errno;
}

static void record_end(pid_t child, int signal, int status, int64_t stopped_us)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    if (signal)
        deaths[death_count++ % FG_COUNT(deaths)] =
            (struct death){fg_process.pid, child, signal, fg_uptime_ms()};
    const enum outcome outcome = stopped_us >= 0 || signal == SIGTERM ? STOPPED
                                 : signal                             ? KILLED
                                                                      : FAILED;
    /* Healthy scripts have the other two all the time, so they are not worth a new file. */
    if ((outcome != KILLED && !fg_records_are_kept()) ||
        children.recorded[outcome]++ >= most_recorded[outcome])
        return;
    struct fg_text *json = fg_record_begin("death");
    fg_json_number(json, "pid", child);
    fg_json_number(json, "signal", signal);
    fg_json_number(json, "status", status);
    fg_json_number(json, "stopped_us", stopped_us);
    fg_reaping_write_origin(child, json);
    fg_record_commit(json);
}

void fg_reaping_note_end(pid_t child, int signal, int status)
{
    const pid_t pid = fg_pid();
    if (children.owner != pid) {
        children.owner = pid;
        children.successes = children.recorded[FAILED] = 0;
        children.recorded[STOPPED] = children.recorded[KILLED] = 0;
    }
    struct stop *stop = stop_of(child);
    const int64_t stopped_us = stop ? stop->time_us : -1;
    if (stop)
        stop->pid = 0;
    if (!signal && !status && !stop)
        __atomic_add_fetch(&children.successes, 1, __ATOMIC_RELAXED);
    else if (signal != SIGPIPE && !fg_lock_is_held_here())
        record_end(child, signal, status, stopped_us);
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
