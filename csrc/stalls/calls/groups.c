#include "stalls/calls/groups.h"

#include <string.h>

#include "base/system.h"
#include "output/enter.h"
#include "stalls/calls/sites.h"

#define BUCKET_BITS 10
#define ENTRIES_PER_MAPPING 1024
#define MAX_GROUPS_WITH_SAME_MEMBERS (UINT64_C(1) << 24)

/* An entry never leaves its bucket and is never unmapped, so that readers need no lock. */
struct entry {
    struct fg_group group;
    struct entry *next, *older; /* in its bucket, and in the list of all entries */
};
static struct entry *buckets[1 << BUCKET_BITS], *newest;

static struct entry **bucket_of(uint64_t handle)
{
    return &buckets[handle * UINT64_C(0x9e3779b97f4a7c15) >> (64 - BUCKET_BITS)];
}

static struct fg_group *find(struct entry *const *bucket, uint64_t handle)
{
    for (struct entry *entry = __atomic_load_n(bucket, __ATOMIC_ACQUIRE); entry;
         entry = entry->next) {
        if (__atomic_load_n(&entry->group.handle, __ATOMIC_ACQUIRE) == handle)
            return &entry->group;
    }
    return NULL;
}

struct fg_group *fg_group_of(uint64_t handle)
{
    return handle ? find(bucket_of(handle), handle) : NULL;
}

static struct fg_group *add_entry(struct entry **bucket)
{
    static struct entry *spare;
    static size_t spare_count;
    if (!spare_count && (spare = fg_map(ENTRIES_PER_MAPPING * sizeof *spare)))
        spare_count = ENTRIES_PER_MAPPING;
    if (!spare_count)
        return NULL;
    spare_count--;
    *spare = (struct entry){.next = *bucket, .older = newest};
    newest = spare++;
    __atomic_store_n(bucket, newest, __ATOMIC_RELEASE);
    return &newest->group;
}

struct fg_group *fg_group_add(struct fg_group group)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    struct entry **bucket = bucket_of(group.handle);
    struct fg_group *kept = find(bucket, group.handle) ?: find(bucket, 0) ?: add_entry(bucket);
    if (kept)
        *kept = group;
    return kept;
}

void fg_group_remove(uint64_t handle, uint64_t id)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    struct fg_group *group = fg_group_of(handle);
    if (group && group->id == id)
        group->handle = 0;
}

uint64_t fg_group_next_id(uint64_t first)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    uint64_t taken = 0;
    for (const struct entry *entry = newest; entry; entry = entry->older) {
        const uint64_t position = entry->group.id - first;
        if (entry->group.handle && position < MAX_GROUPS_WITH_SAME_MEMBERS && position >= taken)
            taken = position + 1;
    }
    return first + taken;
}

struct fg_group *fg_group_with_recorder_key(uint64_t key)
{
    for (struct entry *entry = newest; entry; entry = entry->older) {
        if (entry->group.handle && entry->group.recorder_key == key)
            return &entry->group;
    }
    return NULL;
}

int64_t fg_group_short_id(uint64_t id)
{
    return id ? (int64_t)(id % (UINT64_C(1) << 48)) : -1;
}

static void write_group(const struct fg_group *group, struct fg_text *json)
{
    fg_json_open(json, NULL, '{');
    fg_json_number(json, "id", fg_group_short_id(group->id));
    fg_json_number(json, "size", group->size);
    fg_json_number(json, "rank", group->rank);
    fg_json_number(json, "calls", group->calls);
    fg_json_string(json, "name", group->name);
    fg_json_number(json, "site", fg_call_site_refer(group->site));
    if (group->is_inner)
        fg_json_bool(json, "inner", true);
    fg_json_close(json, '}');
}

void fg_groups_write(int64_t awaited, int64_t announced, struct fg_text *json)
{
    fg_json_open(json, "groups", '[');
    if (awaited == FG_UNKNOWN_GROUP)
        write_group(&(struct fg_group){.id = FG_UNKNOWN_GROUP, .size = 1}, json);
    for (int is_first_pass = 1; is_first_pass >= 0; is_first_pass--) {
        for (const struct entry *entry = newest; entry; entry = entry->older) {
            const int64_t id = fg_group_short_id(entry->group.id);
            const bool comes_first = id == awaited || id == announced || id == FG_WORLD_GROUP;
            if (entry->group.handle && id != FG_UNKNOWN_GROUP && comes_first == is_first_pass &&
                fg_text_room(json) >= json->size * 3 / 4)
                write_group(&entry->group, json);
        }
    }
    fg_json_close(json, ']');
}

void fg_groups_forget(void)
{
    newest = NULL;
    memset(buckets, 0, sizeof buckets);
}
