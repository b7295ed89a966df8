#include "base/process.h"

#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/procfs.h"
#include "base/settings.h"
#include "stacks/python/interpreter.h"
#include "verdict/assumption.h"

struct fg_process fg_process;

bool fg_process_refresh(void)
{
    const pid_t pid = fg_pid();
    if (pid == fg_process.pid)
        return false;

    fg_process.is_forked = fg_process.pid != 0;
    fg_process.pid = pid;
    if (!fg_process.is_forked) {
        struct utsname system;
        fg_copy(fg_process.host, sizeof fg_process.host,
                syscall(SYS_uname, &system) == 0 ? system.nodename : "unknown");
        fg_process.place = fg_rank_read();
    }
    return true;
}

void fg_process_write(struct fg_text *json)
{
    static char program[FG_PATH_SIZE];
    fg_read_link("/proc/self/exe", program, sizeof program);

    fg_json_string(json, "run", fg_settings.run);
    fg_json_string(json, "host", fg_process.host);
    fg_json_number(json, "pid", fg_process.pid);
    fg_json_number(json, "parent_pid", syscall(SYS_getppid));
    struct fg_task task;
    fg_json_number(json, "start_ticks", fg_task_read(0, 0, &task) ? task.start_ticks : -1);
    fg_json_bool(json, "forked", fg_process.is_forked);
    fg_json_number(json, "rank", fg_process.place.rank);
    fg_json_number(json, "world_size", fg_process.place.world_size);
    fg_json_string(json, "program", program);
    fg_json_string(json, "python", fg_python.version);
    fg_json_string(json, "mode", fg_mode_name(fg_settings.mode));
    fg_json_string(json, "assume", fg_assumption_name());
    fg_json_string(json, "tag", fg_getenv("FORKGUARD_TAG"));
    fg_json_bool(json, "preloaded", fg_settings.is_preloaded);
}

void fg_process_write_thread(struct fg_text *json)
{
    struct fg_task task = {0};
    fg_task_read(0, fg_tid(), &task);
    fg_json_open(json, "thread", '{');
    fg_json_number(json, "id", fg_tid());
    fg_json_string(json, "name", task.name);
    fg_json_close(json, '}');
}
