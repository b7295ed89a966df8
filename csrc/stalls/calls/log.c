#include "stalls/calls/log.h"

#include "stalls/calls/channels.h"
#include "stalls/calls/groups.h"
#include "stalls/calls/sites.h"

#define RING_SIZE 2048
#define MAX_FIRSTS 64
#define KEY_BITS 8

static struct {
    uint64_t newest, newest_at_gpu_sync; /* tickets */
    size_t first_count;                  /* It goes past MAX_FIRSTS if some did not fit. */
    uint64_t first_keys[1 << KEY_BITS];
    struct fg_call firsts[MAX_FIRSTS], ring[RING_SIZE];
} *memory;

void (*fg_write_recorded_calls)(size_t count, struct fg_text *json);

void fg_log_create(void)
{
    memory = memory ?: fg_map(sizeof *memory);
}

/* A mismatch that does not hang is soon out of the ring, but it is usually the first of its kind.
 */
static void keep_if_first(const struct fg_call *call)
{
    const uint64_t parts = (uintptr_t)call->name * 31 + (uintptr_t)call->type * 1021 + call->group;
    const uint64_t key = (parts * 8191 + call->site) * UINT64_C(0x9e3779b97f4a7c15) | 1;
    uint8_t bucket = key >> (64 - KEY_BITS);
    for (; memory->first_keys[bucket]; bucket++) {
        if (memory->first_keys[bucket] == key)
            return;
    }
    const size_t index = __atomic_fetch_add(&memory->first_count, 1, __ATOMIC_RELAXED);
    if (index < MAX_FIRSTS) {
        memory->firsts[index] = *call;
        memory->first_keys[bucket] = key;
    }
}

void fg_log_add(struct fg_call *call)
{
    if (!memory)
        return;
    /* An atomic addition waits for the stores of the last call, and most jobs need none. */
    const bool has_one_caller = !fg_call_slots[1].thread;
    call->ticket = has_one_caller ? ++memory->newest
                                  : __atomic_add_fetch(&memory->newest, 1, __ATOMIC_RELAXED);
    memory->ring[call->ticket % RING_SIZE] = *call;
    __builtin_prefetch(&memory->ring[(call->ticket + 2) % RING_SIZE], 1);
    if (call->kind == FG_COLLECTIVE && call->number && memory->first_count <= MAX_FIRSTS)
        keep_if_first(call);
}

void fg_log_finish(uint64_t ticket, bool has_failed)
{
    struct fg_call *call = ticket && memory ? &memory->ring[ticket % RING_SIZE] : NULL;
    if (call && call->ticket == ticket && (has_failed || call->state == FG_ENQUEUED))
        call->state = has_failed ? FG_CALL_FAILED : FG_DONE;
}

void fg_log_note_gpu_sync(void)
{
    if (memory)
        memory->newest_at_gpu_sync = memory->newest;
}

const char *fg_call_kind_name(enum fg_call_kind kind)
{
    static const char names[][12] = {
        [FG_COLLECTIVE] = "collective",
        [FG_START] = "start",
        [FG_SHUTDOWN] = "shutdown",
        [FG_SEND] = "send",
        [FG_RECEIVE] = "receive",
        [FG_LOCK] = "lock",
        [FG_MESSAGE] = "message",
        [FG_OWN_CALLS] = "own-calls",
        [FG_GPU] = "gpu",
    };
    return names[kind % FG_COUNT(names)];
}

static void write_row(const struct fg_call *call, enum fg_call_state state, struct fg_text *json)
{
    static const char states[][12] = {"enqueued", "done", "failed", "unseen"};
    if (!call->name || fg_text_room(json) < json->size / 2)
        return;
    fg_json_open(json, NULL, '[');
    fg_json_string(json, NULL, call->name);
    fg_json_string(json, NULL, fg_call_kind_name(call->kind));
    fg_json_number(json, NULL, fg_group_short_id(call->group));
    fg_json_number(json, NULL, call->number ?: -1);
    fg_json_number(json, NULL, call->type ? call->count : -1);
    fg_json_string(json, NULL, call->type);
    fg_json_number(json, NULL, call->peer);
    fg_json_number(json, NULL, call->kind == FG_SEND || call->kind == FG_RECEIVE ? call->tag : -1);
    fg_json_string(json, NULL, states[state % FG_COUNT(states)]);
    fg_json_number(json, NULL, fg_call_site_refer(call->site));
    fg_json_close(json, ']');
}

void fg_call_write_row(const struct fg_call *call, struct fg_text *json)
{
    write_row(call, call->state, json);
}

static bool may_be_unfinished(const struct fg_call *call)
{
    return call->state == FG_ENQUEUED ||
           (call->state == FG_END_UNSEEN && call->ticket > memory->newest_at_gpu_sync);
}

void fg_log_write(size_t count, struct fg_text *json)
{
    const uint64_t newest = memory ? __atomic_load_n(&memory->newest, __ATOMIC_ACQUIRE) : 0;
    size_t unfinished = 0;
    fg_json_open(json, "calls", '[');
    for (uint64_t ticket = newest > RING_SIZE ? newest - RING_SIZE + 1 : 1; ticket <= newest;
         ticket++) {
        const struct fg_call call = memory->ring[ticket % RING_SIZE];
        if (call.ticket == ticket &&
            (ticket + count > newest || (may_be_unfinished(&call) && unfinished++ < count)))
            fg_call_write_row(&call, json);
    }
    fg_json_close(json, ']');
}

void fg_log_write_firsts(struct fg_text *json)
{
    const size_t count = memory ? memory->first_count : 0;
    fg_json_open(json, "first_calls", '[');
    for (size_t i = 0; i < count && i < MAX_FIRSTS; i++)
        write_row(&memory->firsts[i], FG_END_UNSEEN, json); /* The copy's state is out of date. */
    fg_json_close(json, ']');
    fg_json_bool(json, "has_all_firsts", count <= MAX_FIRSTS);
}

void fg_log_forget_group(uint64_t group)
{
    for (size_t i = 0; memory && i < RING_SIZE; i++) {
        if (memory->ring[i].group == group)
            memory->ring[i].number = 0;
        if (i < MAX_FIRSTS && memory->firsts[i].group == group) {
            memory->firsts[i].number = 0;
            memory->first_count = MAX_FIRSTS + 1;
        }
    }
    fg_channels_forget_group(group);
}

void fg_log_forget(void)
{
    memory = NULL;
    fg_write_recorded_calls = NULL;
}
