#include "stalls/private_descriptors.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <unistd.h>

#include "base/procfs.h"
#include "base/seccomp.h"
#include "base/settings.h"
#include "base/text.h"
#include "output/console.h"

#define CLOSE_RANGE_UNSHARING 2
/* A single search can miss a file that the job is moving to another descriptor. */
#define SEARCHES 4

static struct kept_file {
    int fd;     /* in the watchdog's table, or -1 */
    int job_fd; /* in the job's table when last checked, or -1 */
    struct stat status;
} console, launcher;

static bool is_private;

static struct kept_file describe(int job_fd)
{
    struct kept_file kept = {.fd = -1, .job_fd = job_fd};
    if (job_fd < 0 || !fg_fstat(job_fd, &kept.status))
        kept.job_fd = -1;
    return kept;
}

static struct kept_file find_launcher(void)
{
    const char *value = fg_settings.kills_on_stall ? fg_getenv("PMI_FD") : NULL;
    const int64_t fd = value ? fg_parse_number(value, NULL) : -1;
    const struct kept_file found = describe(fd > STDERR_FILENO && fd < INT_MAX ? (int)fd : -1);
    return S_ISSOCK(found.status.st_mode) ? found : describe(-1);
}

static bool unshare_table(int highest_wanted)
{
    return fg_try_close_range((unsigned)(highest_wanted + 1), UINT_MAX, CLOSE_RANGE_UNSHARING) ||
           (fg_seccomp_allows(FG_CALL_UNSHARE) && syscall(SYS_unshare, CLONE_FILES) == 0);
}

void fg_private_descriptors_take(bool shares_job_table)
{
    console = describe(fg_console_find());
    launcher = find_launcher();
    const int highest = console.job_fd > launcher.job_fd ? console.job_fd : launcher.job_fd;
    is_private = !shares_job_table && unshare_table(highest);
    if (!is_private)
        return;
    if (console.job_fd == STDERR_FILENO ||
        (console.job_fd >= 0 && syscall(SYS_dup3, console.job_fd, STDERR_FILENO, 0) >= 0))
        console.fd = STDERR_FILENO;
    launcher.fd = launcher.job_fd;
    fg_close_range(0, console.fd < 0 ? STDERR_FILENO : STDERR_FILENO - 1);
    fg_close_range(STDERR_FILENO + 1, launcher.fd - 1);
    fg_close_range((launcher.fd < 0 ? STDERR_FILENO : launcher.fd) + 1, INT_MAX);
}

/* /proc/self refers to the main thread, so it shows the job's table. */
static bool job_writes_to(int job_fd, const struct kept_file *kept)
{
    const struct fg_proc_path path = fg_proc_fd_path(0, job_fd);
    /* Both ends of a pipe have the same inode. Only the mode of the link differs. */
    struct stat file, link;
    return fg_stat(path.text, &file) && file.st_dev == kept->status.st_dev &&
           file.st_ino == kept->status.st_ino &&
           syscall(SYS_newfstatat, AT_FDCWD, path.text, &link, AT_SYMLINK_NOFOLLOW) == 0 &&
           link.st_mode & S_IWUSR;
}

static bool match_job_fd(int job_fd, void *context)
{
    struct kept_file *kept = context;
    if (job_writes_to(job_fd, kept))
        kept->job_fd = job_fd;
    return kept->job_fd < 0;
}

static void release_if_closed(struct kept_file *kept)
{
    /* Nobody waits for EOF on a regular file, and a stat of one may go to a file server. */
    if (kept->fd < 0 || S_ISREG(kept->status.st_mode) || job_writes_to(kept->job_fd, kept))
        return;
    kept->job_fd = -1;
    for (int search = 0; search < SEARCHES && kept->job_fd < 0; search++)
        fg_each_numbered_entry("/proc/self/fd", match_job_fd, kept);
    if (kept->job_fd < 0) {
        fg_close(kept->fd);
        kept->fd = -1;
    }
}

void fg_private_descriptors_release_closed(void)
{
    release_if_closed(&console);
    release_if_closed(&launcher);
}

int fg_private_launcher_socket(void)
{
    return is_private ? launcher.fd : find_launcher().job_fd;
}
