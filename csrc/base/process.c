#include "base/process.h"

#include <sys/utsname.h>

struct fg_process fg_process;

bool fg_process_refresh(pid_t pid)
{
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
