#include "stalls/reporter.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <string.h>
#include <sys/wait.h>

#include "base/seccomp.h"
#include "base/settings.h"
#include "base/text.h"
#include "output/console.h"
#include "stacks/python/interpreter.h"

#define STACK_BYTES (16 * 1024)

static struct command {
    char python[FG_PATH_SIZE], script[FG_PATH_SIZE], libraries[FG_PATH_SIZE];
    const char *arguments[8], *environment[3];
    int console;
    _Alignas(16) char stacks[2][STACK_BYTES];
} *command;

static pid_t owner, keeper;
static bool has_failed;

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

bool fg_reporter_is_available(void)
{
    static char path[FG_PATH_SIZE];
    return !has_failed && fg_settings.out[0] && find_python(path, sizeof path) &&
           fg_seccomp_allows(FG_CALL_EXECVE);
}

static int execute(void *unused)
{
    (void)unused;
    syscall(SYS_execve, command->python, command->arguments, command->environment);
    return 127;
}

/* An exec would make a child visible to the job's wait calls, so this process stands between. It
 * shares our memory, so it makes raw system calls only. */
static int keep(void *unused)
{
    (void)unused;
    if (command->console != STDERR_FILENO)
        syscall(SYS_dup3, command->console, STDERR_FILENO, 0);
    fg_close_range(0, STDERR_FILENO - 1);
    fg_close_range(STDERR_FILENO + 1, INT_MAX);
    const pid_t child =
        clone(execute, command->stacks[1] + STACK_BYTES, CLONE_VM | CLONE_VFORK, NULL);
    int status = 1;
    return child < 0 || syscall(SYS_wait4, child, &status, __WALL, NULL) < 0 || status != 0;
}

bool fg_reporter_start(const char *occasion)
{
    if (keeper && owner == fg_pid())
        return true;
    command = command ?: fg_map(sizeof *command);
    if (!command || !fg_reporter_is_available() || (command->console = fg_console_find()) < 0)
        return false;
    find_python(command->python, sizeof command->python);
    FG_FORMAT(command->script, "%s_boot/live_report.py", fg_package_directory());
    FG_FORMAT(command->libraries, "LD_LIBRARY_PATH=%s", fg_getenv("LD_LIBRARY_PATH") ?: "");
    const char *arguments[] = {command->python, "-I",     "-S", command->script, fg_settings.out,
                               fg_settings.run, occasion, NULL};
    memcpy(command->arguments, arguments, sizeof arguments);
    command->environment[0] = command->libraries;
    command->environment[1] = fg_settings.unfolds_stacks ? "FORKGUARD_VERBOSE=1" : NULL;
    owner = fg_pid();
    keeper = clone(keep, command->stacks[0] + STACK_BYTES, CLONE_VM, NULL);
    has_failed = keeper < 0;
    keeper = has_failed ? 0 : keeper;
    return keeper;
}

enum fg_reporter_state fg_reporter_poll(void)
{
    int status = 0;
    if (!keeper || owner != fg_pid())
        return FG_REPORTER_IDLE;
    if (syscall(SYS_wait4, keeper, &status, __WCLONE | WNOHANG, NULL) == 0)
        return FG_REPORTER_RUNS;
    keeper = 0;
    has_failed = status != 0;
    return has_failed ? FG_REPORTER_FAILED : FG_REPORTER_DONE;
}
