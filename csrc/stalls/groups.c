#include "groups.h"

#include "lifecycle.h"

#define MAX_GROUPS 128

static struct fg_group groups[MAX_GROUPS];
static size_t used;

static struct fg_group *find(uint64_t handle)
{
    for (struct fg_group *group = groups; group < groups + used; group++) {
        if (__atomic_load_n(&group->handle, __ATOMIC_ACQUIRE) == handle)
            return group;
    }
    return NULL;
}

struct fg_group *fg_group_of(uint64_t handle)
{
    return handle ? find(handle) : NULL;
}

void fg_group_add(struct fg_group group)
{
    const struct fg_held held = fg_enter();
    struct fg_group *entry = find(group.handle);
    if (!entry)
        entry = find(0);
    if (!entry && used < MAX_GROUPS)
        entry = &groups[used++];
    if (entry)
        *entry = group;
    fg_unlock(held);
}

void fg_group_remove(uint64_t handle)
{
    const struct fg_held held = fg_enter();
    struct fg_group *group = fg_group_of(handle);
    if (group)
        group->handle = 0;
    fg_unlock(held);
}

void fg_group_write_id(struct fg_text *json, const char *key, uint64_t id)
{
    fg_json_number(json, key, id ? (int64_t)(id % (UINT64_C(1) << 48)) : -1); /* exact as a float */
}

void fg_groups_write(struct fg_text *json)
{
    fg_json_open(json, "groups", '[');
    for (const struct fg_group *group = groups; group < groups + used; group++) {
        if (!group->handle || fg_text_room(json) < json->size * 3 / 4)
            continue;
        fg_json_open(json, NULL, '{');
        fg_group_write_id(json, "id", group->id);
        fg_json_number(json, "size", group->size);
        fg_json_number(json, "rank", group->rank);
        fg_json_number(json, "calls", group->calls);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}

void fg_groups_forget(void)
{
    used = 0;
}
