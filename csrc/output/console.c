#include "console.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static struct {
    bool exists;
    dev_t device;
    ino_t inode;
} original;

void fg_console_remember(void)
{
    struct stat status;
    /* No process inherits a close-on-exec descriptor, so the job itself opened that one. */
    if (syscall(SYS_fcntl, STDERR_FILENO, F_GETFD) != 0 || !fg_fstat(STDERR_FILENO, &status))
        return;
    original.exists = true;
    original.device = status.st_dev;
    original.inode = status.st_ino;
}

static bool is_original(int fd)
{
    struct stat status;
    return original.exists && fg_fstat(fd, &status) && status.st_dev == original.device &&
           status.st_ino == original.inode &&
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

static int find_console(void)
{
    if (is_original(STDERR_FILENO) || is_terminal(STDERR_FILENO))
        return STDERR_FILENO;
    /* Those who capture output, such as pytest and notebook kernels, keep a copy of the old one. */
    int copy = -1;
    fg_each_numbered_entry("/proc/self/fd", keep_if_original, &copy);
    return copy;
}

void fg_console_write(const char *message, size_t length)
{
    struct pollfd console = {.fd = find_console(), .events = POLLOUT};
    /* A full pipe's reader may be a thread that waits for the GIL, which we may hold. */
    struct timespec patience = {.tv_sec = 2};
    if (console.fd >= 0 && syscall(SYS_ppoll, &console, 1, &patience, NULL, 8) == 1)
        fg_write(console.fd, message, length);
}
