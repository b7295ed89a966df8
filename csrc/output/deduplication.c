#include "output/deduplication.h"

#include <sys/mman.h>

#define SHARED_KEYS 64
#define MAX_REPEATED_RECORDS 256

static struct {
    uint64_t keys[SHARED_KEYS];
    uint64_t record_count;
} *shared;

bool fg_dedup_is_new(uint64_t key)
{
    static uint64_t seen[256];
    static size_t seen_count;
    for (size_t i = 0; i < seen_count && i < FG_COUNT(seen); i++) {
        if (seen[i] == key)
            return false;
    }
    seen[seen_count++ % FG_COUNT(seen)] = key;
    return true;
}

void fg_dedup_share(void)
{
    if (!shared)
        shared = (void *)syscall(SYS_mmap, NULL, sizeof *shared, PROT_READ | PROT_WRITE,
                                 MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

bool fg_dedup_has_room_in_tree(void)
{
    return !shared || shared == MAP_FAILED ||
           __atomic_add_fetch(&shared->record_count, 1, __ATOMIC_RELAXED) <= MAX_REPEATED_RECORDS;
}

bool fg_dedup_is_new_in_tree(uint64_t key)
{
    return !shared || shared == MAP_FAILED ||
           __atomic_exchange_n(&shared->keys[key % SHARED_KEYS], key, __ATOMIC_RELAXED) != key;
}
