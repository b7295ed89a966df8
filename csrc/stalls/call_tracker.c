#include "stalls/call_tracker.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "base/settings.h"
#include "output/enter.h"
#include "stalls/activity.h"
#include "stalls/call_sites.h"
#include "stalls/groups.h"
#include "stalls/watchdog.h"

struct fg_call_slot fg_call_slots[FG_MAX_CALL_SLOTS];
bool (*fg_is_background_caller)(uintptr_t address);
static bool have_started;

static FG_THREAD_LOCAL struct {
    struct fg_call_slot *slot;
    bool has_claimed;
} this_thread;

static bool is_free(const struct fg_call_slot *slot, bool may_reuse)
{
    return !slot->thread || (may_reuse && syscall(SYS_tgkill, fg_pid(), slot->thread, 0) != 0);
}

static struct fg_call_slot *claim_slot(uintptr_t caller)
{
    this_thread.has_claimed = true;
    const struct fg_held held = fg_enter();
    const bool is_ignored =
        fg_tid() != fg_pid() && fg_is_background_caller && fg_is_background_caller(caller);
    /* The first pass looks for an unused slot, the second for one whose thread has exited. */
    for (size_t i = 0; !is_ignored && !this_thread.slot && i < 2 * FG_MAX_CALL_SLOTS; i++) {
        struct fg_call_slot *slot = &fg_call_slots[i % FG_MAX_CALL_SLOTS];
        if (is_free(slot, i >= FG_MAX_CALL_SLOTS)) {
            *slot = (struct fg_call_slot){.thread = fg_tid()};
            this_thread.slot = slot;
        }
    }
    have_started = true;
    fg_unlock(&held);
    fg_watchdog_start();
    return this_thread.slot;
}

struct fg_call_slot *fg_call_enter(struct fg_call call, uintptr_t caller, uintptr_t stack_address)
{
    if (!fg_settings.stall_after_ms)
        return NULL;
    struct fg_call_slot *slot = this_thread.has_claimed ? this_thread.slot : claim_slot(caller);
    if (!slot)
        return NULL;
    /* Ignore a nested call. If the new call is not deeper, an exception ended the open one. */
    const bool is_open = slot->sequence & 1;
    if (is_open && (stack_address < slot->stack_address ||
                    (stack_address == slot->stack_address && stack_address == FG_OUTERMOST)))
        return NULL;
    if (call.kind == FG_START)
        fg_activity_before_start();
    const uint64_t sequence = slot->sequence + 1 + is_open;
    call.site = (uint16_t)fg_call_site_now(caller);
    slot->calls[sequence / 2 % FG_CALLS_PER_SLOT] = call;
    slot->stack_address = stack_address;
    slot->label[0] = '\0';
    __atomic_store_n(&slot->sequence, sequence, __ATOMIC_RELEASE);
    return slot;
}

void fg_call_leave(struct fg_call_slot *slot, bool has_failed)
{
    if (!slot || !(slot->sequence & 1))
        return;
    if (fg_call_at(slot, slot->sequence)->kind == FG_START)
        fg_activity_after_start();
    if (has_failed)
        slot->failed_sequence = slot->sequence + 1;
    __atomic_store_n(&slot->sequence, slot->sequence + 1, __ATOMIC_RELEASE);
}

bool fg_calls_have_started(void)
{
    return have_started;
}

const struct fg_call *fg_call_at(const struct fg_call_slot *slot, uint64_t sequence)
{
    return &slot->calls[(sequence - 1) / 2 % FG_CALLS_PER_SLOT];
}

void fg_call_write(const struct fg_call *call, struct fg_text *json)
{
    static const char *const kinds[] = {
        [FG_COLLECTIVE] = "collective",
        [FG_MESSAGE] = "message",
        [FG_START] = "start",
        [FG_SHUTDOWN] = "shutdown",
    };
    fg_json_string(json, "name", call->name ? call->name : "?");
    fg_json_string(json, "kind", kinds[call->kind % FG_COUNT(kinds)]);
    fg_json_number(json, "group", fg_group_short_id(call->group));
    fg_json_number(json, "number", call->number ? call->number : -1);
    fg_json_number(json, "peer", call->peer);
    fg_call_site_write(call->site, json);
}

void fg_calls_write_finished(struct fg_text *json)
{
    const struct fg_call_slot *busiest = &fg_call_slots[0];
    for (size_t i = 1; i < FG_MAX_CALL_SLOTS; i++)
        busiest = fg_call_slots[i].sequence > busiest->sequence ? &fg_call_slots[i] : busiest;
    fg_json_open(json, "left", '[');
    uint64_t sequence = busiest->sequence & ~UINT64_C(1);
    for (int listed = 1; sequence && listed < FG_CALLS_PER_SLOT; listed++, sequence -= 2) {
        fg_json_open(json, NULL, '{');
        fg_call_write(fg_call_at(busiest, sequence), json);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}

FG_RUN_BY_CHILD void fg_calls_forget(void)
{
    if (!have_started)
        return;
    have_started = this_thread.has_claimed = false;
    this_thread.slot = NULL;
    for (size_t i = 0; i < FG_MAX_CALL_SLOTS && fg_call_slots[i].thread; i++)
        fg_call_slots[i] = (struct fg_call_slot){0};
    fg_groups_forget();
}
