#include "stalls/calls/channels.h"

#include "output/enter.h"
#include "stalls/calls/groups.h"

#define BUCKET_BITS 12
#define MAX_CHANNELS (1 << (BUCKET_BITS - 1))
#define MAX_WRITTEN 128
#define ANY_PEER (-1)

static struct {
    size_t count;
    struct channel {
        uint64_t group; /* 0 in a free bucket */
        int peer;
        int64_t sent, received;
    } buckets[1 << BUCKET_BITS];
} *table;

/* The channel, or the free bucket where it belongs. */
static struct channel *bucket_of(uint64_t group, int peer)
{
    size_t bucket = (group * 8191 + peer) * UINT64_C(0x9e3779b97f4a7c15) >> (64 - BUCKET_BITS);
    for (;; bucket = (bucket + 1) % FG_COUNT(table->buckets)) {
        struct channel *channel = &table->buckets[bucket];
        const uint64_t found = __atomic_load_n(&channel->group, __ATOMIC_ACQUIRE);
        if (!found || (found == group && channel->peer == peer))
            return channel;
    }
}

static __attribute__((noinline)) struct channel *add(uint64_t group, int peer)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    table = table ?: fg_map(sizeof *table);
    struct channel *channel = table ? bucket_of(group, peer) : NULL;
    if (channel && !channel->group) {
        channel->peer = peer;
        __atomic_store_n(&channel->group, group, __ATOMIC_RELEASE);
        table->count++;
    }
    return channel;
}

static struct channel *channel_of(uint64_t group, int peer)
{
    struct channel *channel = table ? bucket_of(group, peer) : NULL;
    if (channel && channel->group)
        return channel;
    return table && table->count >= MAX_CHANNELS ? NULL : add(group, peer);
}

void fg_channel_number(struct fg_call *call, bool is_counted)
{
    const bool is_known = call->group && call->group != FG_UNKNOWN_GROUP;
    struct channel *channel =
        is_known ? channel_of(call->group, call->peer < 0 ? ANY_PEER : call->peer) : NULL;
    if (!channel)
        return;
    int64_t *counter = call->kind == FG_SEND ? &channel->sent : &channel->received;
    call->number = __atomic_fetch_add(counter, is_counted, __ATOMIC_RELAXED) + 1;
}

void fg_channels_write(struct fg_text *json)
{
    fg_json_open(json, "channels", '[');
    for (size_t i = 0, written = 0; table && i < FG_COUNT(table->buckets); i++) {
        const struct channel *channel = &table->buckets[i];
        if (!channel->group || written++ >= MAX_WRITTEN)
            continue;
        fg_json_open(json, NULL, '[');
        fg_json_number(json, NULL, fg_group_short_id(channel->group));
        fg_json_number(json, NULL, channel->peer);
        fg_json_number(json, NULL, channel->sent);
        fg_json_number(json, NULL, channel->received);
        fg_json_close(json, ']');
    }
    fg_json_close(json, ']');
    fg_json_bool(json, "has_all_channels", !table || table->count <= MAX_WRITTEN);
}

void fg_channels_forget_group(uint64_t group)
{
    for (size_t i = 0; table && i < FG_COUNT(table->buckets); i++) {
        if (table->buckets[i].group == group)
            table->buckets[i].sent = table->buckets[i].received = 0;
    }
}

void fg_channels_forget(void)
{
    table = NULL;
}
