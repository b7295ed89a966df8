#include "output/console.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>

#include "base/procfs.h"

#define MAX_ANCESTORS 8

static struct {
    bool exists;
    dev_t device;
    ino_t inode;
} original;

/* A close-on-exec descriptor is not a standard stream, but a file that reused the number. */
static bool is_standard_stream(int fd)
{
    return syscall(SYS_fcntl, fd, F_GETFD) == 0;
}

void fg_console_remember(void)
{
    struct stat status;
    if (!is_standard_stream(STDERR_FILENO) || !fg_fstat(STDERR_FILENO, &status))
        return;
    original.exists = true;
    original.device = status.st_dev;
    original.inode = status.st_ino;
}

static bool is_original_file(const struct stat *status)
{
    return original.exists && status->st_dev == original.device && status->st_ino == original.inode;
}

static bool is_original(int fd)
{
    struct stat status;
    return fg_fstat(fd, &status) && is_original_file(&status) &&
           (syscall(SYS_fcntl, fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
}

static bool is_terminal(int fd)
{
    struct winsize size;
    unsigned number;
    /* Exclude a pseudo-terminal's master: what we write there becomes another program's input. */
    return syscall(SYS_ioctl, fd, TIOCGWINSZ, &size) == 0 &&
           syscall(SYS_ioctl, fd, TIOCGPTN, &number) != 0;
}

static bool keep_if_original(int fd, void *found)
{
    if (!is_original(fd))
        return true;
    *(int *)found = fd;
    return false;
}

int fg_console_find(void)
{
    if (is_original(STDERR_FILENO) || is_terminal(STDERR_FILENO))
        return STDERR_FILENO;
    /* Tools that capture output, such as pytest and Jupyter, keep a dup of the original. */
    int copy = -1;
    fg_each_numbered_entry("/proc/self/fd", keep_if_original, &copy);
    return copy;
}

/* Writes whole lines, up to PIPE_BUF bytes at a time, so that a pipe does not interleave them. */
static bool write_lines(int fd, const char *message, size_t length)
{
    struct pollfd target = {.fd = fd, .events = POLLOUT};
    /* Do not block for ever: a full pipe's reader may be waiting for the GIL, which we may hold. */
    struct timespec timeout = {.tv_sec = 2};
    while (fd >= 0 && length && syscall(SYS_ppoll, &target, 1, &timeout, NULL, 8) == 1) {
        const size_t most = length < PIPE_BUF ? length : PIPE_BUF;
        const char *line_end = memrchr(message, '\n', most);
        const size_t written =
            fg_write(fd, message, line_end ? (size_t)(line_end + 1 - message) : most);
        if (!written)
            break;
        message += written;
        length -= written;
    }
    return length == 0;
}

struct search {
    pid_t pid;
    int opened;
};

static bool open_if_original(int fd, void *context)
{
    struct search *search = context;
    const struct fg_proc_path path = fg_proc_fd_path(search->pid, fd);
    struct stat status;
    /* A pipe on another descriptor may be the reading end, and its reader may have seen EOF. */
    if (fg_stat(path.text, &status) && is_original_file(&status) &&
        (fd == STDERR_FILENO || !S_ISFIFO(status.st_mode)))
        search->opened = fg_open(path.text, O_WRONLY | O_APPEND);
    return search->opened < 0;
}

/* The shell or the launcher that started us may still have the original open. */
static bool write_through_ancestor(const char *message, size_t length)
{
    struct search search = {.opened = -1};
    struct fg_task task;
    for (int step = 0; step < MAX_ANCESTORS && search.opened < 0; step++) {
        if (!fg_task_read(search.pid, 0, &task) || !task.parent)
            return false;
        search.pid = task.parent;
        fg_each_numbered_entry(fg_proc_path(search.pid, 0, "fd").text, open_if_original, &search);
    }
    const bool is_written = write_lines(search.opened, message, length);
    if (search.opened >= 0)
        fg_close(search.opened);
    return is_written;
}

static bool is_file(int fd, nlink_t min_links)
{
    struct stat status;
    return fg_fstat(fd, &status) && S_ISREG(status.st_mode) && status.st_nlink >= min_links;
}

void fg_console_write(const char *message, size_t length)
{
    write_lines(fg_console_find(), message, length);
}

void fg_console_write_fatal(const char *message, size_t length)
{
    const int console = fg_console_find();
    bool is_shown = write_lines(console, message, length);
    /* Also write to the redirection, where the library's own error will go. That counts only for a
     * named file: a pipe or an unlinked file may be a capture, which is lost with the process. */
    if (console != STDERR_FILENO && is_standard_stream(STDERR_FILENO))
        is_shown |= write_lines(STDERR_FILENO, message, length) && is_file(STDERR_FILENO, 1);
    if (is_shown || write_through_ancestor(message, length))
        return;
    /* Launchers and containers log standard output too. Leave a file alone: it may hold results. */
    if (is_standard_stream(STDOUT_FILENO) && !is_file(STDOUT_FILENO, 0))
        write_lines(STDOUT_FILENO, message, length);
}
