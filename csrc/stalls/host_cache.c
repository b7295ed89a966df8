#include "stalls/host_cache.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "base/text.h"

#define LIFETIME_MS 1020
/* By then every rank has started, and a process that is killed later leaves no file behind. */
#define UNLINK_AFTER_MS 60000

static struct reading {
    int64_t time_ms, stamp;
} own, *shared = &own;

static char path[80];
static int64_t opened_ms;
static bool is_mapped;

void fg_host_cache_open(const char *key)
{
    if (shared != &own)
        syscall(SYS_munmap, shared, sizeof *shared);
    shared = &own;
    own.time_ms = is_mapped = 0;
    FG_FORMAT(path, "/dev/shm/forkguard-%ld-%016lx", syscall(SYS_geteuid),
              fg_hash_string(FG_HASH_START, key));
}

/* Not before the first reading: most programs exit sooner. */
static void map_file(void)
{
    is_mapped = true;
    opened_ms = fg_uptime_ms();
    const int fd = fg_open(path, O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW);
    struct stat status;
    /* The write allocates the page. In a full /dev/shm, a store into a hole would raise SIGBUS. */
    if (fd >= 0 && fg_fstat(fd, &status) && S_ISREG(status.st_mode) &&
        status.st_uid == syscall(SYS_geteuid) &&
        (status.st_size || fg_write(fd, (char[sizeof own]){0}, sizeof own) == sizeof own)) {
        void *memory =
            (void *)syscall(SYS_mmap, NULL, sizeof own, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        shared = memory == MAP_FAILED ? &own : memory;
    }
    if (fd >= 0)
        fg_close(fd);
}

int64_t fg_host_cache_read(int64_t (*read)(void))
{
    if (!is_mapped)
        map_file();
    const int64_t now_ms = fg_uptime_ms();
    if (now_ms - opened_ms > UNLINK_AFTER_MS)
        fg_host_cache_unlink();
    int64_t time_ms = __atomic_load_n(&shared->time_ms, __ATOMIC_ACQUIRE);
    /* A time far ahead comes from another time namespace. */
    const bool is_stale = now_ms - time_ms >= LIFETIME_MS || time_ms - now_ms >= LIFETIME_MS;
    if (is_stale && __atomic_compare_exchange_n(&shared->time_ms, &time_ms, now_ms, false,
                                                __ATOMIC_ACQ_REL, __ATOMIC_RELAXED))
        shared->stamp = read();
    return shared->stamp;
}

void fg_host_cache_unlink(void)
{
    if (shared != &own && path[0])
        syscall(SYS_unlinkat, AT_FDCWD, path, 0);
    path[0] = '\0';
}
