#include "stalls/calls/tracker.h"

#include <string.h>
#include <sys/param.h>

#include "base/settings.h"
#include "output/enter.h"
#include "stalls/calls/channels.h"
#include "stalls/calls/gpu.h"
#include "stalls/calls/groups.h"
#include "stalls/calls/pace.h"
#include "stalls/calls/requests.h"
#include "stalls/calls/sites.h"
#include "stalls/library_threads.h"
#include "stalls/watchdog.h"

/* A loop that does no more than this between two polls has no work of its own. */
#define SHORTEST_GAP_NS 1000

struct fg_call_slot *fg_call_slots FG_WRITTEN_AT_FORK(2);
bool (*fg_is_background_caller)(uintptr_t address);
struct fg_untracked_progress fg_untracked_progress;
const char *fg_framework;

static FG_THREAD_LOCAL struct {
    struct fg_call_slot *slot;
    bool has_claimed;
} this_thread;

static bool is_free(const struct fg_call_slot *slot, bool may_reuse)
{
    return !slot->thread || (may_reuse && syscall(SYS_tgkill, fg_pid(), slot->thread, 0) != 0);
}

static __attribute__((noinline)) struct fg_call_slot *claim_slot(uintptr_t caller)
{
    this_thread.has_claimed = true;
    const struct fg_held held = fg_enter();
    fg_log_create();
    fg_pace_start();
    fg_call_slots = fg_call_slots ?: fg_map(FG_MAX_CALL_SLOTS * sizeof *fg_call_slots);
    const bool is_main = fg_tid() == fg_pid();
    const bool is_ignored =
        !fg_call_slots || (!is_main && fg_is_background_caller && fg_is_background_caller(caller));
    /* The first pass looks for an unused slot, the second for one whose thread has exited. */
    for (size_t i = 0; !is_ignored && !this_thread.slot && i < 2 * FG_MAX_CALL_SLOTS; i++) {
        struct fg_call_slot *slot = &fg_call_slots[i % FG_MAX_CALL_SLOTS];
        if (is_free(slot, i >= FG_MAX_CALL_SLOTS)) {
            *slot = (struct fg_call_slot){.thread = fg_tid(), .is_main = is_main};
            this_thread.slot = slot;
        }
    }
    fg_unlock(&held);
    fg_watchdog_start();
    return this_thread.slot;
}

bool fg_call_is_nested(struct fg_caller caller)
{
    /* If the new call is not deeper, an exception has ended the open one. */
    const struct fg_call_slot *slot = this_thread.slot;
    return slot && slot->sequence & 1 &&
           (caller.frame < slot->caller.frame || slot->caller.frame == UINTPTR_MAX);
}

struct fg_call_slot *fg_call_slot_for(struct fg_caller caller)
{
    if (!fg_settings.stall_after_ms || fg_call_is_nested(caller))
        return NULL;
    return this_thread.has_claimed ? this_thread.slot : claim_slot(caller.address);
}

void fg_call_post(struct fg_call_slot *slot, struct fg_call *call, struct fg_caller caller)
{
    if (!slot)
        return;
    call->site = fg_call_site_now(caller);
    fg_log_add(call);
    if (call->kind == FG_COLLECTIVE)
        fg_pace_step();
}

void fg_call_enter(struct fg_call_slot *slot, const struct fg_call *call, struct fg_caller caller)
{
    if (!slot)
        return;
    if (call->kind == FG_START)
        fg_library_threads_before_start();
    slot->call = *call;
    slot->call.site = call->site ?: fg_call_site_now(caller);
    slot->request_count = 0;
    slot->label[0] = '\0';
    slot->caller = caller;
    slot->entered_ns = fg_coarse_ns();
    __atomic_store_n(&slot->sequence, (slot->sequence + 1) | 1, __ATOMIC_RELEASE);
}

void fg_call_leave(struct fg_call_slot *slot, bool has_failed)
{
    if (!slot || !(slot->sequence & 1))
        return;
    const enum fg_call_kind kind = slot->call.kind;
    if (kind == FG_START)
        fg_library_threads_after_start();
    else if (kind == FG_COLLECTIVE || (slot->is_main && kind != FG_SHUTDOWN))
        fg_pace_add_wait(slot->entered_ns);
    if (has_failed)
        slot->failed_sequence = slot->sequence + 1;
    __atomic_store_n(&slot->sequence, slot->sequence + 1, __ATOMIC_RELEASE);
}

struct fg_call_slot *fg_call_begin(struct fg_call call, struct fg_caller caller)
{
    struct fg_call_slot *slot = fg_call_slot_for(caller);
    fg_call_post(slot, &call, caller);
    fg_call_enter(slot, &call, caller);
    return slot;
}

void fg_call_end(struct fg_call_slot *slot, bool has_failed)
{
    if (slot)
        fg_log_finish(slot->call.ticket, has_failed);
    fg_call_leave(slot, has_failed);
}

void fg_poll_begin(struct fg_call_slot *slot, const struct fg_call *call, struct fg_caller caller)
{
    if (!slot)
        return;
    const int64_t now_ns = fg_precise_ns();
    slot->entered_ns = now_ns - slot->polled_ns < SHORTEST_GAP_NS ? slot->polled_ns : now_ns;
    if (__atomic_load_n(&slot->has_poll, __ATOMIC_ACQUIRE))
        return;
    slot->poll = *call;
    slot->poll.site = call->site ?: fg_call_site_now(caller);
    slot->label[0] = '\0';
    __atomic_store_n(&slot->has_poll, true, __ATOMIC_RELEASE);
}

void fg_poll_end(struct fg_call_slot *slot, bool is_over)
{
    if (!slot)
        return;
    const int64_t now_ns = fg_precise_ns();
    slot->polling_ns += now_ns - MAX(slot->entered_ns, slot->polled_ns);
    slot->polled_ns = now_ns;
    slot->polls += !is_over;
    __atomic_store_n(&slot->sequence, slot->sequence + 2 * is_over, __ATOMIC_RELEASE);
}

static const struct fg_call *unfinished_call(uint64_t handle)
{
    const struct fg_call *call = fg_request_find(handle);
    return call && call->state == FG_ENQUEUED ? call : NULL;
}

void fg_call_await(struct fg_call_slot *slot, uint64_t handle)
{
    if (!slot || !unfinished_call(handle))
        return;
    slot->requests[slot->request_count % FG_MAX_AWAITED] = handle;
    __atomic_store_n(&slot->request_count, slot->request_count + 1, __ATOMIC_RELEASE);
}

/* A probe is not in the log, and goes after the calls that are. */
static uint64_t order_of(const struct fg_call *call)
{
    return call->ticket ?: UINT64_MAX;
}

size_t fg_call_list_awaited(const struct fg_call_slot *slot, uint64_t first,
                            const struct fg_call *calls[FG_MAX_AWAITED])
{
    const uint64_t end = __atomic_load_n(&slot->request_count, __ATOMIC_ACQUIRE);
    size_t count = 0;
    for (uint64_t i = MAX(first, end - MIN(end, FG_MAX_AWAITED)); i < end; i++) {
        const struct fg_call *call = unfinished_call(slot->requests[i % FG_MAX_AWAITED]);
        size_t at = 0;
        while (call && at < count && calls[at] != call && order_of(calls[at]) <= order_of(call))
            at++;
        if (!call || (at < count && calls[at] == call))
            continue;
        memmove(&calls[at + 1], &calls[at], (count++ - at) * sizeof *calls);
        calls[at] = call;
    }
    return count;
}

bool fg_calls_have_started(void)
{
    return fg_call_slots;
}

FG_RUN_BY_CHILD void fg_calls_forget(void)
{
    if (!fg_call_slots)
        return;
    this_thread.has_claimed = false;
    this_thread.slot = fg_call_slots = NULL;
    fg_gpu_calls = (struct fg_gpu_calls){0};
    fg_channels_forget();
    fg_groups_forget();
    fg_log_forget();
    fg_pace_forget();
}
