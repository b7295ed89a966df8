#include "stalls/private_descriptors.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <unistd.h>

#include "base/seccomp.h"
#include "base/settings.h"
#include "base/text.h"
#include "output/console.h"

#define CLOSE_RANGE_UNSHARING 2
/* A job that moves a file from one number to another can slip past a single search. */
#define SEARCHES 4

static struct kept {
    int fd;      /* in our table; -1 for none */
    int jobs_fd; /* where the job had that file at the last look; -1 for nowhere */
    struct stat status;
} console, launcher;

static bool is_private;

static struct kept describe(int jobs_fd)
{
    struct kept kept = {.fd = -1, .jobs_fd = jobs_fd};
    if (jobs_fd < 0 || !fg_fstat(jobs_fd, &kept.status))
        kept.jobs_fd = -1;
    return kept;
}

static struct kept find_launcher(void)
{
    const char *value = fg_settings.kills_on_stall ? fg_getenv("PMI_FD") : NULL;
    const int64_t fd = value ? fg_parse_number(value, NULL) : -1;
    const struct kept found = describe(fd > STDERR_FILENO && fd < INT_MAX ? (int)fd : -1);
    return S_ISSOCK(found.status.st_mode) ? found : describe(-1);
}

static bool unshare_table(int highest_wanted)
{
    if (fg_seccomp_allows(FG_CALL_CLOSE_RANGE) &&
        syscall(SYS_close_range, highest_wanted + 1, UINT_MAX, CLOSE_RANGE_UNSHARING) == 0)
        return true;
    return fg_seccomp_allows(FG_CALL_UNSHARE) && syscall(SYS_unshare, CLONE_FILES) == 0;
}

void fg_private_descriptors_take(bool shares_jobs_table)
{
    console = describe(fg_console_find());
    launcher = find_launcher();
    const int highest = console.jobs_fd > launcher.jobs_fd ? console.jobs_fd : launcher.jobs_fd;
    is_private = !shares_jobs_table && unshare_table(highest);
    if (!is_private)
        return;
    if (console.jobs_fd == STDERR_FILENO ||
        (console.jobs_fd >= 0 && syscall(SYS_dup3, console.jobs_fd, STDERR_FILENO, 0) >= 0))
        console.fd = STDERR_FILENO;
    launcher.fd = launcher.jobs_fd;
    fg_close_range(0, console.fd < 0 ? STDERR_FILENO : STDERR_FILENO - 1);
    fg_close_range(STDERR_FILENO + 1, launcher.fd - 1);
    fg_close_range((launcher.fd < 0 ? STDERR_FILENO : launcher.fd) + 1, INT_MAX);
}

/* /proc/self is the main thread, and so shows the job's table. */
static bool job_writes_to(int jobs_fd, const struct kept *kept)
{
    char path[32];
    struct fg_text text = FG_TEXT(path);
    fg_text_add(&text, "/proc/self/fd/");
    fg_text_number(&text, jobs_fd);
    /* Both ends of a pipe are one file. The link's mode tells them apart. */
    struct stat file, link;
    return fg_stat(path, &file) && file.st_dev == kept->status.st_dev &&
           file.st_ino == kept->status.st_ino &&
           syscall(SYS_newfstatat, AT_FDCWD, path, &link, AT_SYMLINK_NOFOLLOW) == 0 &&
           link.st_mode & S_IWUSR;
}

static bool note_if_same(int jobs_fd, void *context)
{
    struct kept *kept = context;
    if (job_writes_to(jobs_fd, kept))
        kept->jobs_fd = jobs_fd;
    return kept->jobs_fd < 0;
}

static void release_if_closed(struct kept *kept)
{
    /* Nobody waits for the end of a regular file, and a look at one may go to a file server. */
    if (kept->fd < 0 || S_ISREG(kept->status.st_mode) || job_writes_to(kept->jobs_fd, kept))
        return;
    kept->jobs_fd = -1;
    for (int search = 0; search < SEARCHES && kept->jobs_fd < 0; search++)
        fg_each_numbered_entry("/proc/self/fd", note_if_same, kept);
    if (kept->jobs_fd < 0) {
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
    return is_private ? launcher.fd : find_launcher().jobs_fd;
}
