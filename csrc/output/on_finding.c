#include "output/on_finding.h"

#include <fcntl.h>
#include <time.h>

#include "base/seccomp.h"
#include "base/text.h"
#include "output/helper.h"
#include "output/live_directory.h"
#include "output/records.h"

/* The command's own limit is in forkguard/launch/hook.py. The rest is for Python's start. */
#define LONGEST_WAIT_MS 15000

struct request {
    char path[FG_RECORD_PATH_SIZE];
    int64_t made_ms;
};

static struct request last, own;
static pid_t owner FG_WRITTEN_AT_FORK(2); /* of "own"; every exit reads it */

static bool is_pending(const struct request *request)
{
    struct stat file;
    return request->made_ms && fg_uptime_ms() - request->made_ms < LONGEST_WAIT_MS &&
           fg_stat(request->path, &file) && file.st_size == 0;
}

static bool start_helper(void)
{
    static struct fg_helper helper;
    fg_helper_poll(&helper);
    fg_seccomp_probe();
    if (!fg_helper_start(&helper, "finding", true))
        return false;
    own = last;
    owner = fg_pid();
    return true;
}

bool fg_on_finding_request(uint64_t key)
{
    const char *hook = fg_getenv("FORKGUARD_HOOK");
    const bool is_on = hook && *hook && !fg_env_equals("FORKGUARD_HOOK", "off");
    const char *directory = is_on ? fg_live_path("findings") : NULL;
    if (!directory)
        return true;
    syscall(SYS_mkdirat, AT_FDCWD, directory, 0700);
    FG_FORMAT(last.path, "%s/%016lx", directory, key);
    const int claim = fg_open(last.path, O_WRONLY | O_CREAT | O_EXCL);
    if (claim >= 0)
        fg_close(claim);
    const bool is_supervised = fg_exists(fg_live_path("hook-supervisor") ?: "");
    last.made_ms = is_supervised ? 0 : fg_uptime_ms();
    /* A helper that is still at work looks for new requests before it ends. */
    if (claim < 0 || is_supervised || (owner == fg_pid() && is_pending(&own)) || start_helper())
        return true;
    syscall(SYS_unlinkat, AT_FDCWD, last.path, 0);
    return false;
}

static void await(const struct request *request)
{
    while (is_pending(request))
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = 20000000}, NULL);
}

FG_RUN_BY_CHILD void fg_on_finding_await_own(void)
{
    if (owner && owner == fg_pid()) {
        await(&own);
        await(&last);
    }
}

void fg_on_finding_await_last(void)
{
    await(&last);
}
