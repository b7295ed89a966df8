#include "family.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "records.h"

#define MAX_LISTED_CHILDREN 128

static struct shared {
    int64_t listed_children, unlisted_forks;
    uint64_t told[64];
} *shared;

static pid_t founder;
static int64_t written;

void fg_family_found(void)
{
    if (founder)
        return;
    founder = fg_pid();
    void *page = (void *)syscall(SYS_mmap, NULL, sizeof *shared, PROT_READ | PROT_WRITE,
                                 MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    shared = page == MAP_FAILED ? NULL : page;
}

bool fg_family_may_list(void)
{
    if (!shared ||
        __atomic_fetch_add(&shared->listed_children, 1, __ATOMIC_RELAXED) < MAX_LISTED_CHILDREN)
        return true;
    __atomic_fetch_add(&shared->unlisted_forks, 1, __ATOMIC_RELAXED);
    return false;
}

bool fg_family_is_first_to_tell(uint64_t news)
{
    return !shared || __atomic_exchange_n(&shared->told[news % FG_COUNT(shared->told)], news,
                                          __ATOMIC_RELAXED) != news;
}

FG_RUN_BY_CHILD bool fg_family_is_behind(void)
{
    return shared && founder == fg_pid() && shared->unlisted_forks != written;
}

void fg_family_flush(void)
{
    if (!fg_family_is_behind())
        return;
    written = shared->unlisted_forks;
    struct fg_text *json = fg_record_begin("unlisted");
    fg_json_number(json, "count", written);
    fg_record_end(json);
    fg_records_append(json->data, json->length);
}
