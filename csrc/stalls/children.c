#include "stalls/children.h"

#include <signal.h>
#include <sys/param.h>
#include <sys/wait.h>

#include "base/process.h"
#include "base/settings.h"
#include "output/enter.h"
#include "output/records.h"
#include "output/sites.h"
#include "stacks/python/interpreter.h"
#include "stalls/own_thread.h"

#define MAX_RECORDED_DEATHS 64

static struct {
    pid_t pid;
    int site;
} forks[256];
static unsigned fork_count;

static struct death {
    pid_t parent, pid;
    int signal;
    int64_t at_ms;
} deaths[4];
static unsigned death_count;

static pid_t (*real_waitpid)(pid_t pid, int *status, int options);

static void write_death(const struct death *death, struct fg_text *json)
{
    fg_json_number(json, "pid", death->pid);
    fg_json_number(json, "signal", death->signal);
    fg_children_write_origin(death->pid, json);
}

static void record_death(pid_t child, int signal)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    struct death *death = &deaths[death_count++ % FG_COUNT(deaths)];
    *death = (struct death){fg_process.pid, child, signal, fg_uptime_ms()};
    if (fg_settings.is_enabled && death_count <= MAX_RECORDED_DEATHS) {
        struct fg_text *json = fg_record_begin("death");
        write_death(death, json);
        fg_record_commit(json);
    }
}

static pid_t wrap_waitpid(pid_t pid, int *status, int options)
{
    const pid_t child = real_waitpid(pid, status, options);
    /* Healthy jobs end children with these two signals. SIGTERM can still explain a stall. */
    if (child > 0 && status && WIFSIGNALED(*status) && WTERMSIG(*status) != SIGPIPE &&
        (WTERMSIG(*status) != SIGTERM || fg_settings.stall_after_ms))
        record_death(child, WTERMSIG(*status));
    return child;
}

void fg_children_watch(void)
{
    static bool is_tried;
    if (is_tried || !fg_python.start)
        return;
    is_tried = true;
    fg_python_rebind("waitpid", wrap_waitpid, (void **)&real_waitpid);
}

FG_RUN_BY_CHILD void fg_children_note_fork(pid_t child, int site)
{
    if (child <= 0 || !fg_settings.is_watched)
        return;
    const unsigned index = __atomic_fetch_add(&fork_count, 1, __ATOMIC_RELAXED) % FG_COUNT(forks);
    forks[index].pid = child;
    forks[index].site = site;
}

void fg_children_write_origin(pid_t child, struct fg_text *json)
{
    for (size_t i = 0; i < fork_count && i < FG_COUNT(forks); i++) {
        const struct fg_site *site = forks[i].pid == child ? fg_site_numbered(forks[i].site) : NULL;
        if (site && site->details) {
            fg_json_string(json, "forked_at", site->details->at);
            fg_json_string(json, "through", site->details->route.text);
            return;
        }
    }
}

void fg_children_write_deaths(struct fg_text *json)
{
    fg_json_open(json, "deaths", '[');
    for (const struct death *death = deaths; death < deaths + FG_COUNT(deaths); death++) {
        if (death->parent != fg_process.pid)
            continue;
        fg_json_open(json, NULL, '{');
        write_death(death, json);
        fg_json_number(json, "ago_ms", fg_uptime_ms() - death->at_ms);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}

struct search {
    pid_t process;
    bool is_found;
};

static bool stop_at_own_thread(int thread, void *context)
{
    struct search *search = context;
    struct fg_task task;
    search->is_found = fg_task_read(search->process, thread, &task) && fg_is_own_thread(&task);
    return !search->is_found;
}

size_t fg_children_list_unwatched(pid_t *descendants, size_t room, bool *has_watched)
{
    static pid_t left_out[1024];
    const size_t count = fg_descendants_list(0, descendants, MIN(room, FG_COUNT(left_out)));
    size_t kept = 0, left_out_count = 0;
    for (size_t i = 0; i < count; i++) {
        struct fg_task task = {0};
        struct search search = {descendants[i], false};
        fg_task_read(search.process, 0, &task);
        for (size_t k = 0; k < left_out_count; k++)
            search.is_found |= left_out[k] == task.parent;
        if (!search.is_found)
            fg_each_numbered_entry(fg_proc_path(search.process, 0, "task").text, stop_at_own_thread,
                                   &search);
        if (search.is_found)
            left_out[left_out_count++] = search.process;
        else
            descendants[kept++] = search.process;
    }
    *has_watched = left_out_count;
    return kept;
}
