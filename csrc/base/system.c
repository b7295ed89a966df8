#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

#include "base/peek.h"
#include "base/seccomp.h"
#include "base/text.h"

FG_RUN_BY_CHILD pid_t fg_pid(void)
{
    return (pid_t)syscall(SYS_getpid);
}

pid_t fg_tid(void)
{
    return (pid_t)syscall(SYS_gettid);
}

static int64_t read_clock_us(clockid_t clock)
{
    struct timespec now = {0};
    syscall(SYS_clock_gettime, clock, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int64_t fg_now_microseconds(void)
{
    return read_clock_us(CLOCK_REALTIME);
}

int64_t fg_uptime_ms(void)
{
    return read_clock_us(CLOCK_MONOTONIC) / 1000 + 1;
}

void *fg_map(size_t size)
{
    void *memory = (void *)syscall(SYS_mmap, NULL, size, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

int fg_open(const char *path, int flags)
{
    /* O_NONBLOCK: if somebody has replaced the file with a FIFO, the job must not hang. */
    const int fd =
        (int)syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0600);
    return fd < 0 && errno == EMFILE && fg_peek_free_descriptor() ? fg_open(path, flags) : fd;
}

void fg_create_empty_file(const char *path)
{
    const int fd = fg_open(path, O_WRONLY | O_CREAT | O_EXCL);
    if (fd >= 0)
        fg_close(fd);
    else if (errno == EMFILE || errno == ENFILE) /* Only a fallback: sandboxes may forbid it. */
        syscall(SYS_mknodat, AT_FDCWD, path, S_IFREG | 0600, 0);
}

void fg_close(int fd)
{
    syscall(SYS_close, fd);
}

static bool keep_highest(int fd, void *highest)
{
    if (fd > *(int *)highest)
        *(int *)highest = fd;
    return true;
}

bool fg_try_close_range(unsigned first, unsigned last, unsigned flags)
{
    return fg_seccomp_allows(FG_CALL_CLOSE_RANGE) &&
           syscall(SYS_close_range, first, last, flags) == 0;
}

void fg_close_range(int first, int last)
{
    if (first > last || fg_try_close_range((unsigned)first, (unsigned)last, 0))
        return;
    /* Before Linux 5.9, or in a sandbox. The limit may be a billion, so look at what is open. */
    fg_close(first); /* If the table is full, this frees a descriptor for the listing. */
    int highest = 0;
    struct rlimit limit = {0};
    if (!fg_each_numbered_entry("/proc/thread-self/fd", keep_highest, &highest) &&
        !fg_each_numbered_entry("/proc/self/fd", keep_highest, &highest)) {
        syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
        highest = limit.rlim_cur < INT32_MAX ? (int)limit.rlim_cur : INT32_MAX - 1;
    }
    for (int fd = first + 1; fd <= last && fd <= highest; fd++)
        fg_close(fd);
}

bool fg_fstat(int fd, struct stat *status)
{
    return syscall(SYS_fstat, fd, status) == 0;
}

bool fg_stat(const char *path, struct stat *status)
{
    return syscall(SYS_newfstatat, AT_FDCWD, path, status, 0) == 0;
}

bool fg_exists(const char *path)
{
    return fg_stat(path, &(struct stat){0});
}

ssize_t fg_read_at(int fd, void *buffer, size_t size, uint64_t offset)
{
    return syscall(SYS_pread64, fd, buffer, size, offset);
}

bool fg_read_file(const char *path, char *buffer, size_t size)
{
    const int fd = fg_open(path, O_RDONLY);
    const ssize_t length = fd < 0 ? -1 : fg_read_at(fd, buffer, size - 1, 0);
    if (fd >= 0)
        fg_close(fd);
    buffer[length > 0 ? length : 0] = '\0';
    return length > 0;
}

bool fg_read_link(const char *path, char *buffer, size_t size)
{
    const ssize_t length = syscall(SYS_readlinkat, AT_FDCWD, path, buffer, size - 1);
    buffer[length > 0 ? length : 0] = '\0';
    return length > 0;
}

size_t fg_write(int fd, const char *data, size_t size)
{
    uint64_t pending_before = 0;
    syscall(SYS_rt_sigpending, &pending_before, sizeof pending_before);

    const ssize_t written = syscall(SYS_write, fd, data, size);
    if (written >= 0)
        return (size_t)written;

    const int failure = errno;
    if (failure == EPIPE || failure == EFBIG) {
        const uint64_t ours = FG_SIGNAL_BIT(failure == EPIPE ? SIGPIPE : SIGXFSZ) & ~pending_before;
        const struct timespec at_once = {0};
        syscall(SYS_rt_sigtimedwait, &ours, NULL, &at_once, sizeof ours);
    }
    errno = failure;
    return 0;
}

bool fg_each_numbered_entry(const char *directory, bool (*visit)(int number, void *context),
                            void *context)
{
    struct entry {
        uint64_t inode, offset;
        unsigned short size;
        unsigned char type;
        char name[];
    };
    _Alignas(8) char entries[1024];

    const int fd = fg_open(directory, O_RDONLY | O_DIRECTORY);
    if (fd < 0)
        return false;
    ssize_t length;
    bool wanted = true;
    do {
        length = syscall(SYS_getdents64, fd, entries, sizeof entries);
        for (ssize_t at = 0; wanted && at < length;) {
            const struct entry *entry = (const struct entry *)(entries + at);
            const int64_t number =
                fg_parse_number(entry->name + strcspn(entry->name, "0123456789"), NULL);
            if (number >= 0)
                wanted = visit((int)number, context);
            at += entry->size;
        }
    } while (wanted && length > 0);
    fg_close(fd);
    return length >= 0;
}

int fg_wait_for_clone(pid_t child)
{
    int status = 0;
    while (child > 0 && syscall(SYS_wait4, child, &status, __WCLONE, NULL) < 0 && errno == EINTR) {
    }
    return status;
}

char *fg_getenv(const char *name)
{
    if (fg_is_memory_trusted())
        return getenv(name);
    const size_t length = strlen(name);
    char *entry, copy[160];
    for (char **at = environ; fg_peek(&entry, (uintptr_t)at, sizeof entry) && entry; at++) {
        if (fg_peek_string(copy, (uintptr_t)entry, sizeof copy) && fg_starts_with(copy, name) &&
            copy[length] == '=' && strlen(copy) < sizeof copy - 1)
            return entry + length + 1;
    }
    return NULL;
}

bool fg_env_is_true(const char *name)
{
    const char *value = fg_getenv(name);
    char lower[8];
    size_t length = 0;
    for (; value && value[length] && length < sizeof lower; length++)
        lower[length] = value[length] | (value[length] >= 'A' ? 32 : 0);
    return fg_is_among("1 true yes on ", lower, length);
}

bool fg_env_equals(const char *name, const char *value)
{
    const char *actual = fg_getenv(name);
    return actual && strcmp(actual, value) == 0;
}
