#include "output/shared_counters.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct shared {
    uint64_t told[64];
} *shared;

void fg_family_found(void)
{
    static bool is_tried;
    if (is_tried)
        return;
    is_tried = true;
    void *page = (void *)syscall(SYS_mmap, NULL, sizeof *shared, PROT_READ | PROT_WRITE,
                                 MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    shared = page == MAP_FAILED ? NULL : page;
}

bool fg_family_is_first_to_tell(uint64_t news)
{
    return !shared || __atomic_exchange_n(&shared->told[news % FG_COUNT(shared->told)], news,
                                          __ATOMIC_RELAXED) != news;
}
