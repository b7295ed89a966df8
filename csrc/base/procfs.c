#include "base/procfs.h"

#include <string.h>

#define EXITING 0x4              /* PF_EXITING */
#define FORKED_WITHOUT_EXEC 0x40 /* PF_FORKNOEXEC */

struct fg_proc_path fg_proc_path(pid_t pid, pid_t thread, const char *name)
{
    struct fg_proc_path path;
    struct fg_text text = FG_TEXT(path.text);
    fg_text_format(&text, pid ? "/proc/%d/" : "/proc/self/", pid);
    if (thread)
        fg_text_format(&text, "task/%d/", thread);
    fg_text_add(&text, name);
    return path;
}

struct fg_proc_path fg_proc_fd_path(pid_t pid, int fd)
{
    char name[16];
    FG_FORMAT(name, "fd/%d", fd);
    return fg_proc_path(pid, 0, name);
}

bool fg_descriptor_path(int fd, char *buffer, size_t size)
{
    return fg_read_link(fg_proc_fd_path(0, fd).text, buffer, size);
}

/* Fields are numbered as in proc(5), where the name is field 2. */
static int64_t field(const char *name_end, int wanted)
{
    const char *at = name_end;
    for (int number = 2; at && number < wanted; number++)
        at = strchr(at + 1, ' ');
    return at ? fg_parse_number(at + 1, NULL) : -1;
}

int64_t fg_pid_namespace(void)
{
    struct stat namespace;
    return fg_stat("/proc/self/ns/pid", &namespace) ? (int64_t)namespace.st_ino : -1;
}

bool fg_task_read(pid_t pid, pid_t thread, struct fg_task *task)
{
    char line[1024];
    fg_read_file(fg_proc_path(pid, thread, "stat").text, line, sizeof line);
    const char *name = strchr(line, '('), *end = strrchr(line, ')');
    if (!name || !end || end < name || !end[1])
        return false;
    *task = (struct fg_task){
        .state = end[2],
        .parent = (pid_t)field(end, 4),
        .is_forked = field(end, 9) & FORKED_WITHOUT_EXEC,
        .is_exiting = field(end, 9) & EXITING,
        .has_terminal = field(end, 7) != 0,
        .cpu_ticks = field(end, 14) + field(end, 15),
        .reaped_ticks = field(end, 16) + field(end, 17),
        .thread_count = (int)field(end, 20),
        .start_ticks = field(end, 22),
        .wait_status = (int)field(end, 52),
    };
    struct fg_text text = FG_TEXT(task->name);
    fg_text_add_bytes(&text, name + 1, (size_t)(end - name - 1));
    return true;
}

struct list {
    pid_t *ids;
    size_t count, room;
    pid_t parent; /* whose children are being listed */
};

static bool add(int id, void *context)
{
    struct list *list = context;
    if (list->count < list->room)
        list->ids[list->count++] = id;
    return list->count < list->room;
}

size_t fg_threads_list(pid_t pid, pid_t *threads, size_t room)
{
    struct list list = {threads, 0, room, 0};
    fg_each_numbered_entry(fg_proc_path(pid, 0, "task").text, add, &list);
    return list.count;
}

static bool add_children_of_thread(int thread, void *context)
{
    struct list *list = context;
    char numbers[2048];
    fg_read_file(fg_proc_path(list->parent, thread, "children").text, numbers, sizeof numbers);
    const char *at = numbers;
    for (int64_t child; (child = fg_parse_number(at, &at)) > 0 && *at++ == ' ';)
        add((int)child, list);
    return list->count < list->room;
}

static bool add_if_child(int pid, void *context)
{
    const struct list *list = context;
    struct fg_task task;
    const bool is_child = pid && fg_task_read(pid, 0, &task) && task.parent == list->parent;
    return !is_child || add(pid, context);
}

static struct {
    pid_t owner, pid;
    int64_t start_ticks;
} server;

void fg_descendants_adopt(pid_t worker)
{
    struct fg_task own, task, parent;
    /* If the server has just died, the worker's parent is a subreaper that started before us. */
    if (fg_task_read(0, 0, &own) && fg_task_read(worker, 0, &task) && task.parent > 1 &&
        fg_task_read(task.parent, 0, &parent) && parent.start_ticks > own.start_ticks)
        server = (typeof(server)){fg_pid(), task.parent, parent.start_ticks};
}

static bool has_server(void)
{
    struct fg_task task;
    return server.owner == fg_pid() && fg_task_read(server.pid, 0, &task) &&
           task.start_ticks == server.start_ticks;
}

static void add_children(pid_t parent, struct list *list)
{
    list->parent = parent;
    /* The "children" files need CONFIG_PROC_CHILDREN. */
    if (fg_exists(fg_proc_path(0, fg_pid(), "children").text))
        fg_each_numbered_entry(fg_proc_path(parent, 0, "task").text, add_children_of_thread, list);
    else
        fg_each_numbered_entry("/proc", add_if_child, list);
}

size_t fg_descendants_list(pid_t pid, pid_t *descendants, size_t room)
{
    struct list list = {descendants, 0, room, 0};
    add_children(pid ? pid : fg_pid(), &list);
    if (!pid && has_server())
        add_children(server.pid, &list);
    for (size_t next = 0; next < list.count && list.count < room; next++)
        add_children(descendants[next], &list);
    return list.count;
}
