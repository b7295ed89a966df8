#include "base/peek.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "base/lock.h"

#define SMALLEST_PAGE 4096u

static FG_THREAD_LOCAL struct {
    enum {
        NOT_OPENED,
        OWN_PROCESS,
        OTHER_PROCESS
    } source;
    int fd; /* negative if the open failed */
} memory;

bool fg_has_missing_pages;

void fg_peek_close(void)
{
    if (memory.source == NOT_OPENED)
        return;
    memory.source = NOT_OPENED;
    if (memory.fd >= 0)
        fg_close(memory.fd);
}

bool fg_peek_free_descriptor(void)
{
    if (memory.source != OWN_PROCESS)
        return false;
    fg_peek_close();
    return true;
}

void fg_peek_redirect(int fd)
{
    fg_peek_close();
    memory.source = OTHER_PROCESS;
    memory.fd = fd;
}

/* rt_sigprocmask reads the signal set before it rejects the invalid request. So it fails with
 * EFAULT for an unreadable address and with EINVAL for a readable one, and changes nothing. */
static bool page_is_readable(uintptr_t page)
{
    return page != 0 && syscall(SYS_rt_sigprocmask, ~0, page, NULL, 8) < 0 && errno == EINVAL;
}

/* The last resort: it crashes if another thread unmaps the memory between check and copy. */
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
    /* /proc/self/mem stops working when the main thread exits. thread-self needs Linux 3.17. */
    const int fd = fg_open("/proc/thread-self/mem", O_RDONLY);
    return fd < 0 && errno == ENOENT ? fg_open("/proc/self/mem", O_RDONLY) : fd;
}

/* process_vm_readv would be simpler, but a seccomp filter may kill the job for calling it. */
bool fg_peek(void *into, uintptr_t address, size_t size)
{
    if (memory.source == NOT_OPENED) {
        memory.fd = open_own_memory();
        memory.source = OWN_PROCESS;
    }
    const ssize_t copied = memory.fd < 0 ? -1 : fg_read_at(memory.fd, into, size, address);
    const bool is_conclusive =
        memory.source == OTHER_PROCESS || copied >= 0 || (memory.fd >= 0 && errno == EIO);
    if (!fg_lock_is_held_here())
        fg_peek_free_descriptor();
    return is_conclusive ? copied == (ssize_t)size : copy_if_mapped(into, address, size);
}

bool fg_peek_string(char *into, uintptr_t address, size_t size)
{
    /* Read page by page, because the string may end just before unmapped memory. */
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

void fg_distrust_memory(void)
{
    fg_has_missing_pages = true;
}

bool fg_is_memory_trusted(void)
{
    return !fg_has_missing_pages;
}
