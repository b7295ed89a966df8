#include "output/console.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/procfs.h"

#define FURTHEST_ANCESTOR 8

static struct {
    bool exists;
    dev_t device;
    ino_t inode;
} original;

/* A descriptor that closes on exec is no standard stream, but a file that took the free number. */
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
    /* What is written to a pseudo-terminal's master is typed into another program. */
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
    /* Those who capture output, such as pytest and notebook kernels, keep a copy of the old one. */
    int copy = -1;
    fg_each_numbered_entry("/proc/self/fd", keep_if_original, &copy);
    return copy;
}

/* In pieces of whole lines, each of which a pipe takes at once and keeps together. */
static bool write_lines(int fd, const char *message, size_t length)
{
    struct pollfd target = {.fd = fd, .events = POLLOUT};
    /* A full pipe's reader may be a thread that waits for the GIL, which we may hold. */
    struct timespec patience = {.tv_sec = 2};
    while (fd >= 0 && length && syscall(SYS_ppoll, &target, 1, &patience, NULL, 8) == 1) {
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
    struct fg_proc_path path = fg_proc_path(search->pid, 0, "fd/");
    struct fg_text text = {path.text, sizeof path.text, strlen(path.text)};
    struct stat status;
    fg_text_number(&text, fd);
    /* A pipe that only its reader has left has reached its end. */
    if (fg_stat(path.text, &status) && is_original_file(&status) &&
        (fd == STDERR_FILENO || !S_ISFIFO(status.st_mode)))
        search->opened = fg_open(path.text, O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY);
    return search->opened < 0;
}

/* The shell or the launcher that started us may still have the original open. */
static bool write_through_ancestor(const char *message, size_t length)
{
    struct search search = {.opened = -1};
    struct fg_task task;
    for (int step = 0; step < FURTHEST_ANCESTOR && search.opened < 0; step++) {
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

static bool is_file(int fd, nlink_t least_names)
{
    struct stat status;
    return fg_fstat(fd, &status) && S_ISREG(status.st_mode) && status.st_nlink >= least_names;
}

void fg_console_write(const char *message, size_t length)
{
    write_lines(fg_console_find(), message, length);
}

void fg_console_write_fatal(const char *message, size_t length)
{
    const int console = fg_console_find();
    bool is_told = write_lines(console, message, length);
    /* The library's own last words go to the redirection. A pipe or an unnamed file may be a
     * capture, which dies with the process. */
    if (console != STDERR_FILENO && is_standard_stream(STDERR_FILENO))
        is_told |= write_lines(STDERR_FILENO, message, length) && is_file(STDERR_FILENO, 1);
    if (is_told || write_through_ancestor(message, length))
        return;
    /* A launcher or a container puts standard output in the log too. A file may hold results. */
    if (is_standard_stream(STDOUT_FILENO) && !is_file(STDOUT_FILENO, 0))
        write_lines(STDOUT_FILENO, message, length);
}
