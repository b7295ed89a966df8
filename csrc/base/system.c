#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/lock.h"
#include "base/seccomp.h"
#include "base/text.h"
#include "loader/target_process.h"

#define SMALLEST_PAGE 4096u

/* This thread's descriptor of its own memory, kept until it releases the lock. */
static __thread __attribute__((tls_model("initial-exec"))) struct {
    bool is_tried;
    int fd;
} own_memory;

FG_RUN_BY_CHILD pid_t fg_pid(void)
{
    return (pid_t)syscall(SYS_getpid);
}

pid_t fg_tid(void)
{
    return (pid_t)syscall(SYS_gettid);
}

int64_t fg_now_microseconds(void)
{
    struct timespec now = {0};
    syscall(SYS_clock_gettime, CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int64_t fg_uptime_ms(void)
{
    struct timespec now = {0};
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000 + 1;
}

void *fg_map(size_t size)
{
    void *memory = (void *)syscall(SYS_mmap, NULL, size, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

void fg_peek_finish(void)
{
    if (!own_memory.is_tried)
        return;
    own_memory.is_tried = false;
    if (own_memory.fd >= 0)
        fg_close(own_memory.fd);
}

int fg_open(const char *path, int flags)
{
    /* O_NONBLOCK: a FIFO in a file's place must not hang the job. */
    const int fd =
        (int)syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0600);
    if (fd >= 0 || errno != EMFILE || !own_memory.is_tried)
        return fd;
    fg_peek_finish(); /* It may hold the last free descriptor. */
    return fg_open(path, flags);
}

void fg_create_empty_file(const char *path)
{
    const int fd = fg_open(path, O_WRONLY | O_CREAT | O_EXCL);
    if (fd >= 0)
        fg_close(fd);
    else if (errno == EMFILE || errno == ENFILE) /* Only then: sandboxes often forbid mknod. */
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
    fg_close(first); /* Leaves room for the listing in a full table. */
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

bool fg_descriptor_path(int fd, char *buffer, size_t size)
{
    char link[32];
    struct fg_text text = FG_TEXT(link);
    fg_text_add(&text, "/proc/self/fd/");
    fg_text_number(&text, fd);
    return fg_read_link(link, buffer, size);
}

static uint64_t signal_bit(int number)
{
    return UINT64_C(1) << (number - 1);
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
        const uint64_t ours = signal_bit(failure == EPIPE ? SIGPIPE : SIGXFSZ) & ~pending_before;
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

/* The kernel copies the signal set in before it checks the request, so EFAULT and EINVAL tell
 * an unreadable address from a readable one, and nothing changes. */
static bool page_is_readable(uintptr_t page)
{
    return page != 0 && syscall(SYS_rt_sigprocmask, ~0, page, NULL, 8) < 0 && errno == EINVAL;
}

/* Not safe from a thread that unmaps the memory just then, so this is the last resort. */
static bool copy_if_mapped(void *into, uintptr_t address, size_t size)
{
    if (address + size < address)
        return false;
    for (uintptr_t page = address - address % SMALLEST_PAGE; page < address + size;
         page += SMALLEST_PAGE) {
        if (!page_is_readable(page))
            return false;
    }
    memcpy(into, (const void *)address, size);
    return true;
}

static int open_own_memory(void)
{
    /* /proc/self has no memory once the main thread has ended. Linux before 3.17 has no other. */
    const int fd = fg_open("/proc/thread-self/mem", O_RDONLY);
    return fd < 0 && errno == ENOENT ? fg_open("/proc/self/mem", O_RDONLY) : fd;
}

/* Not by process_vm_readv, for which a seccomp filter may kill the job. */
bool fg_peek(void *into, uintptr_t address, size_t size)
{
    const struct fg_target *other = fg_other_process();
    if (other)
        return fg_read_at(other->memory, into, size, address) == (ssize_t)size;
    if (!own_memory.is_tried) {
        own_memory.fd = open_own_memory();
        own_memory.is_tried = true;
    }
    const ssize_t copied = own_memory.fd < 0 ? -1 : fg_read_at(own_memory.fd, into, size, address);
    const bool is_answered = copied >= 0 || (own_memory.fd >= 0 && errno == EIO);
    if (!fg_lock_is_held_here())
        fg_peek_finish();
    return is_answered ? copied == (ssize_t)size : copy_if_mapped(into, address, size);
}

bool fg_peek_string(char *into, uintptr_t address, size_t size)
{
    /* Page by page: the string may end just before unmapped memory. */
    for (size_t have = 0; have < size - 1;) {
        size_t part = SMALLEST_PAGE - (address + have) % SMALLEST_PAGE;
        if (part > size - 1 - have)
            part = size - 1 - have;
        if (!fg_peek(into + have, address + have, part)) {
            into[0] = '\0';
            return false;
        }
        if (memchr(into + have, '\0', part))
            return true;
        have += part;
    }
    into[size - 1] = '\0';
    return true;
}

static bool has_holes;

void fg_distrust_memory(void)
{
    has_holes = true;
}

bool fg_is_memory_trusted(void)
{
    return !has_holes;
}

char *fg_getenv(const char *name)
{
    if (!has_holes)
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

bool fg_load(void *into, uintptr_t address, size_t size, bool stable)
{
    if (!stable || has_holes)
        return fg_peek(into, address, size);
    memcpy(into, (const void *)address, size);
    return true;
}
