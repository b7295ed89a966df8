#include "output/helper.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "base/peek.h"
#include "base/seccomp.h"
#include "base/settings.h"
#include "base/text.h"
#include "output/console.h"
#include "stacks/python/interpreter.h"

#define STACK_BYTES (16 * 1024)
#define MAX_VARIABLES 4096
#define LONGEST_START_MS 2000

struct fg_helper_memory {
    char python[FG_PATH_SIZE], script[FG_PATH_SIZE];
    const char *arguments[9], *environment[MAX_VARIABLES + 1];
    int console;
    bool is_detached, keeper_stays, has_failed;
    volatile bool has_started;
    _Alignas(16) char stacks[2][STACK_BYTES];
};

static bool find_python(char *path, size_t size)
{
    const char *given = fg_getenv("FORKGUARD_REPORTER");
    if (fg_env_equals("FORKGUARD_PYTHON", "none"))
        return false;
    fg_copy(path, size, given ?: "");
    if (fg_exists(path))
        return true;
    return fg_python.minor >= 8 && fg_read_link("/proc/self/exe", path, size) &&
           fg_starts_with(fg_basename(path), "python");
}

bool fg_helper_is_available(void)
{
    static char path[FG_PATH_SIZE];
    return fg_settings.out[0] && find_python(path, sizeof path) &&
           fg_seccomp_allows(FG_CALL_EXECVE);
}

/* The job's variables, except LD_PRELOAD and any on a page that this child did not inherit. */
static void copy_environment(const char **copy)
{
    char *entry, start[sizeof "LD_PRELOAD="];
    size_t count = 0;
    for (char **at = environ;
         count < MAX_VARIABLES && fg_peek(&entry, (uintptr_t)at, sizeof entry) && entry; at++) {
        if (fg_peek_string(start, (uintptr_t)entry, sizeof start) &&
            strcmp(start, "LD_PRELOAD=") != 0)
            copy[count++] = entry;
    }
}

static int execute(void *argument)
{
    struct fg_helper_memory *memory = argument;
    syscall(SYS_execve, memory->python, memory->arguments, memory->environment);
    memory->has_failed = true;
    return 127;
}

/* An exec would make a child visible to the job's wait calls, so this process stands between. It
 * shares our memory, so it makes raw system calls only. */
static int keep(void *argument)
{
    struct fg_helper_memory *memory = argument;
    if (memory->is_detached)
        syscall(SYS_setsid);
    if (memory->console != STDERR_FILENO &&
        syscall(SYS_dup3, memory->console, STDERR_FILENO, 0) < 0)
        fg_close(STDERR_FILENO);
    fg_close_range(0, STDERR_FILENO - 1);
    fg_close_range(STDERR_FILENO + 1, INT_MAX);
    const pid_t child =
        clone(execute, memory->stacks[1] + STACK_BYTES, CLONE_VM | CLONE_VFORK, memory);
    memory->has_failed |= child < 0;
    memory->has_started = true;
    int status = child < 0;
    if (child > 0 && memory->keeper_stays)
        syscall(SYS_wait4, child, &status, __WALL, NULL);
    return status != 0;
}

/* An orphan would become this process's own child. */
static bool adopts_orphans(void)
{
    int is_subreaper = 0;
    syscall(SYS_prctl, PR_GET_CHILD_SUBREAPER, &is_subreaper, 0, 0, 0);
    return is_subreaper || fg_pid() == 1;
}

static void release(struct fg_helper *helper)
{
    syscall(SYS_munmap, helper->memory, sizeof *helper->memory);
    *helper = (struct fg_helper){0};
}

bool fg_helper_start(struct fg_helper *helper, const char *occasion, bool is_detached)
{
    struct fg_helper_memory *memory = fg_helper_is_available() ? fg_map(sizeof *memory) : NULL;
    if (!memory)
        return false;
    find_python(memory->python, sizeof memory->python);
    FG_FORMAT(memory->script, "%s_boot/live_report.py", fg_package_directory());
    const char *arguments[] = {memory->python,
                               "-I",
                               "-S",
                               memory->script,
                               fg_settings.out,
                               fg_settings.run,
                               occasion,
                               fg_settings.unfolds_stacks ? "verbose" : NULL};
    memcpy(memory->arguments, arguments, sizeof arguments);
    copy_environment(memory->environment);
    memory->console = fg_console_find();
    memory->is_detached = is_detached;
    memory->keeper_stays = !is_detached || adopts_orphans();

    const pid_t keeper = clone(keep, memory->stacks[0] + STACK_BYTES, CLONE_VM, memory);
    *helper = (struct fg_helper){keeper, fg_pid(), memory};
    if (keeper < 0 || !memory->keeper_stays) {
        fg_wait_for_clone(keeper);
        const bool has_started = memory->has_started && !memory->has_failed;
        release(helper);
        return has_started;
    }
    /* Until the exec, the keeper uses this thread's errno and the job's variables. */
    for (int waited_ms = 0; !memory->has_started && waited_ms < LONGEST_START_MS; waited_ms++)
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = 1000000}, NULL);
    return !memory->has_failed;
}

enum fg_helper_state fg_helper_poll(struct fg_helper *helper)
{
    int status = 0;
    if (!helper->keeper || helper->owner != fg_pid())
        return FG_HELPER_IDLE;
    if (syscall(SYS_wait4, helper->keeper, &status, __WCLONE | WNOHANG, NULL) == 0)
        return FG_HELPER_RUNS;
    release(helper);
    return status ? FG_HELPER_FAILED : FG_HELPER_DONE;
}
