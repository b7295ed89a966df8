#include "stalls/wait_timer.h"

#include <string.h>
#include <sys/param.h>

#include "output/enter.h"
#include "stacks/thread_dump.h"
#include "stalls/activity.h"

struct fg_library_warning fg_library_warning;

/* DistributedDataParallel waits in C++, where no hook is called, so look at the native stack. */
static const char *find_native_call(void)
{
    const char *name = NULL;
    FG_SCOPED const struct fg_held held = fg_enter();
    const struct fg_thread_snapshot *snapshot = fg_thread_snapshot_take(0, fg_pid(), true);
    for (size_t i = 0; snapshot && i < snapshot->native.depth; i++) {
        const char *symbol = snapshot->native.symbols[i];
        if (fg_starts_with(symbol, "_ZN4c10d7Reducer"))
            name = "DDP's allreduce";
        else if (!name && fg_starts_with(symbol, "_ZN4c10d") && !strstr(symbol, "Store") &&
                 !strstr(symbol, "detail"))
            name = "a torch collective";
    }
    return name;
}

/* Chooses the longest wait. A thread may block in a receive for the whole life of a healthy job, so
 * a wait for a message counts only while the rest of the process makes no progress. */
static void choose_wait(struct fg_waits *waits)
{
    waits->current = (struct fg_call_wait){0};
    for (size_t i = 0; i < FG_MAX_CALL_SLOTS; i++) {
        const uint64_t sequence = waits->slots[i].sequence;
        if (!(sequence & 1))
            continue;
        const struct fg_call_slot *slot = &fg_call_slots[i];
        const struct fg_call call = *fg_call_at(slot, sequence);
        const bool is_listener = call.kind == FG_MESSAGE && slot->thread != fg_pid();
        int64_t since_ms = is_listener ? waits->asleep_since_ms : waits->slots[i].since_ms;
        if (call.kind == FG_MESSAGE)
            since_ms = MAX(since_ms, waits->quiet_since_ms);
        if (!waits->current.id || (!is_listener && since_ms <= waits->current.since_ms))
            waits->current = (struct fg_call_wait){call, slot, sequence, since_ms};
    }
}

void fg_waits_update(struct fg_waits *waits, int64_t now_ms, int64_t suspended_ms)
{
    waits->quiet_since_ms += suspended_ms;
    waits->asleep_since_ms += suspended_ms;
    const int64_t main_cpu_ns = fg_main_thread_cpu_ns();
    if (main_cpu_ns != waits->main_cpu_ns) {
        waits->asleep_since_ms = now_ms;
        waits->is_sleep_examined = false;
    }
    waits->main_cpu_ns = main_cpu_ns;
    for (size_t i = 0; i < FG_MAX_CALL_SLOTS && fg_call_slots[i].thread; i++) {
        const uint64_t sequence = __atomic_load_n(&fg_call_slots[i].sequence, __ATOMIC_ACQUIRE);
        waits->slots[i].since_ms += suspended_ms;
        if (sequence != waits->slots[i].sequence)
            waits->quiet_since_ms = waits->slots[i].since_ms = now_ms;
        waits->slots[i].sequence = sequence;
        waits->has_made_calls |= sequence != 0;
    }
    choose_wait(waits);
    if (waits->current.id || !fg_calls_have_started() ||
        now_ms - waits->asleep_since_ms < FG_ACTIVITY_WINDOW_MS)
        return;
    if (!waits->is_sleep_examined)
        waits->native_call = find_native_call();
    waits->is_sleep_examined = true;
    if (waits->native_call)
        waits->current = (struct fg_call_wait){.call = {.name = waits->native_call, .peer = -1},
                                               .id = (uint64_t)main_cpu_ns,
                                               .since_ms = waits->asleep_since_ms};
}

enum fg_outcome fg_wait_outcome(const struct fg_call_wait *wait)
{
    if (!wait->slot)
        return wait->id == (uint64_t)fg_main_thread_cpu_ns() ? FG_STILL_WAITING : FG_CLEARED;
    if (__atomic_load_n(&wait->slot->sequence, __ATOMIC_ACQUIRE) == wait->id)
        return FG_STILL_WAITING;
    return wait->slot->failed_sequence == wait->id + 1 ? FG_FAILED : FG_CLEARED;
}
