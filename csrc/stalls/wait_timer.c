#include "stalls/wait_timer.h"

#include <sys/param.h>
#include <time.h>

#include "base/settings.h"
#include "stacks/thread_dump.h"
#include "stalls/calls/gpu.h"
#include "stalls/native_waits.h"
#include "stalls/rules.h"

/* The kernel's encoding of a thread's CPUCLOCK_SCHED. */
#define THREAD_CPU_CLOCK(thread) ((clockid_t)(~(unsigned)(thread) << 3 | 6))
#define LONGEST_SLEEP_BETWEEN_POLLS_MS 2500
#define IDLE_NS_PER_MS 100000 /* a tenth of a core */

struct fg_library_warning fg_library_warning;

#define EACH_SLOT(i)                                                                               \
    for (size_t i = 0; fg_call_slots && i < FG_MAX_CALL_SLOTS && fg_call_slots[i].thread; i++)

int64_t fg_thread_cpu_ns(pid_t thread)
{
    struct timespec used = {0};
    syscall(SYS_clock_gettime, THREAD_CPU_CLOCK(thread), &used);
    return used.tv_sec * 1000000000 + used.tv_nsec;
}

/* A loop of polls is a wait if it does little else: it spends its CPU time on them, or sleeps. */
static void time_polls(struct fg_slot_timer *timer, struct fg_call_slot *slot, int64_t now_ms,
                       int64_t elapsed_ms)
{
    if (slot->polls == timer->polls && !timer->polling_since_ms)
        return;
    if (__atomic_load_n(&slot->has_poll, __ATOMIC_ACQUIRE)) {
        timer->poll = slot->poll;
        __atomic_store_n(&slot->has_poll, false, __ATOMIC_RELEASE);
    }
    const int64_t cpu_ns = fg_thread_cpu_ns(slot->thread), used_ns = cpu_ns - timer->cpu_ns;
    const bool has_worked = timer->polling_since_ms && used_ns > elapsed_ms * IDLE_NS_PER_MS &&
                            used_ns > 2 * (slot->polling_ns - timer->polling_ns);
    timer->polled_ms = slot->polls != timer->polls ? now_ms : timer->polled_ms;
    if (has_worked || !timer->polling_since_ms || timer->since_ms == now_ms) {
        timer->polling_since_ms = now_ms;
        timer->first_request = slot->request_count;
    }
    if (now_ms - timer->polled_ms > LONGEST_SLEEP_BETWEEN_POLLS_MS)
        timer->polling_since_ms = 0;
    timer->polls = slot->polls;
    timer->polling_ns = slot->polling_ns;
    timer->cpu_ns = cpu_ns;
}

/* After one poll, a thread may just as well be stuck elsewhere. */
static bool is_polling(const struct fg_slot_timer *timer)
{
    return timer->polling_since_ms && timer->polled_ms > timer->polling_since_ms;
}

static void time_slots(struct fg_waits *waits, int64_t now_ms, int64_t suspended_ms)
{
    EACH_SLOT(i)
    {
        struct fg_slot_timer *timer = &waits->slots[i];
        const uint64_t sequence = __atomic_load_n(&fg_call_slots[i].sequence, __ATOMIC_ACQUIRE);
        timer->since_ms += suspended_ms;
        if (timer->polling_since_ms) {
            timer->polling_since_ms += suspended_ms;
            timer->polled_ms += suspended_ms;
        }
        if (sequence != timer->sequence)
            waits->quiet_since_ms = timer->since_ms = now_ms;
        timer->sequence = sequence;
        time_polls(timer, &fg_call_slots[i], now_ms, now_ms - waits->updated_ms);
        waits->has_made_calls |= sequence != 0;
    }
    if (fg_untracked_progress.calls != waits->untracked.calls)
        waits->quiet_since_ms = now_ms;
}

/* The thread of the latest call, unless it is a library's: that has no line of the job's. */
static pid_t choose_caller(const struct fg_waits *waits)
{
    pid_t chosen = fg_pid();
    int64_t latest_ns = 0;
    EACH_SLOT(i)
    {
        const struct fg_call_slot *slot = &fg_call_slots[i];
        if (slot->entered_ns > latest_ns && waits->slots[i].sequence &&
            (slot->is_main || fg_thread_runs_users_code(slot->thread))) {
            chosen = slot->thread;
            latest_ns = slot->entered_ns;
        }
    }
    return chosen;
}

/* Spinning in CUDA uses CPU. Any other wait that does so is no longer the same wait. */
static void follow_caller(struct fg_waits *waits, int64_t now_ms)
{
    const bool is_quiet = waits->quiet_since_ms != now_ms;
    if (is_quiet && !waits->is_caller_chosen)
        waits->caller = choose_caller(waits);
    const uint64_t position = is_quiet ? fg_thread_python_position(waits->caller) : 0;
    const int64_t cpu_ns = is_quiet ? fg_thread_cpu_ns(waits->caller) : 0;
    const bool has_run =
        cpu_ns - waits->caller_cpu_ns > (now_ms - waits->updated_ms) * IDLE_NS_PER_MS;
    if (!is_quiet || fg_untracked_progress.gpu_syncs != waits->untracked.gpu_syncs ||
        (waits->is_caller_chosen &&
         (position != waits->position || (has_run && !fg_gpu_calls.has_groups)))) {
        waits->still_since_ms = now_ms;
        waits->next_look_ms = now_ms + fg_sample_interval_ms(fg_settings.stall_after_ms);
        waits->native = (struct fg_call_wait){0};
    }
    waits->is_caller_chosen = is_quiet && cpu_ns; /* A thread that has ended has no clock. */
    waits->position = position;
    waits->caller_cpu_ns = cpu_ns;
}

static bool is_for_a_message(enum fg_call_kind kind)
{
    return kind == FG_SEND || kind == FG_RECEIVE || kind == FG_LOCK || kind == FG_MESSAGE;
}

/* Chooses the longest wait. A thread may block in a receive for the whole life of a healthy job, so
 * a wait for a message counts only while the rest of the process makes no progress. */
static void choose_wait(struct fg_waits *waits)
{
    waits->current = (struct fg_call_wait){0};
    EACH_SLOT(i)
    {
        const struct fg_slot_timer *timer = &waits->slots[i];
        const struct fg_call_slot *slot = &fg_call_slots[i];
        const bool is_in_call = timer->sequence & 1;
        if (!is_in_call && !is_polling(timer))
            continue;
        const struct fg_call call = is_in_call ? slot->call : timer->poll;
        const bool is_listener = is_for_a_message(call.kind) && !slot->is_main;
        const int64_t began_ms = is_in_call ? timer->since_ms : timer->polling_since_ms;
        int64_t since_ms = is_listener ? MAX(began_ms, waits->asleep_since_ms) : began_ms;
        if (is_for_a_message(call.kind))
            since_ms = MAX(since_ms, waits->quiet_since_ms);
        if (!waits->current.id || (!is_listener && since_ms <= waits->current.since_ms))
            waits->current =
                (struct fg_call_wait){call,
                                      slot,
                                      .id = timer->sequence + 1,
                                      .sequence = timer->sequence,
                                      .thread = slot->thread,
                                      .since_ms = since_ms,
                                      .first_request = is_in_call ? 0 : timer->first_request};
    }
}

/* Reading a stack costs milliseconds, so it is done less often the longer nothing moves. */
static void look_at_native_stack(struct fg_waits *waits, int64_t now_ms)
{
    const int64_t limit_ms = fg_settings.stall_after_ms;
    if (!fg_calls_have_started() || now_ms < waits->next_look_ms || !waits->is_caller_chosen)
        return;
    waits->next_look_ms = now_ms + MIN(now_ms - waits->still_since_ms, limit_ms / 2);
    struct fg_call call;
    const pid_t thread = fg_native_wait_find(waits->caller, &call);
    /* A thread that runs cannot always be sampled. Python's position says that it has not left. */
    if (!thread && !(waits->native.id && waits->position))
        waits->native = (struct fg_call_wait){0};
    if (thread && !waits->native.id)
        waits->native =
            (struct fg_call_wait){call, .id = (uint64_t)now_ms, .thread = thread,
                                  .since_ms = MAX(waits->still_since_ms, now_ms - limit_ms / 2)};
}

static bool is_on_gpu(const struct fg_call *call)
{
    const bool is_gpu_call = call->kind == FG_GPU || call->state == FG_END_UNSEEN ||
                             call->kind == FG_OWN_CALLS || call->kind == FG_SHUTDOWN;
    return is_gpu_call && fg_gpu_calls.has_groups && !fg_gpu_calls.starting_groups;
}

void fg_waits_update(struct fg_waits *waits, int64_t now_ms, int64_t suspended_ms)
{
    waits->quiet_since_ms += suspended_ms;
    waits->asleep_since_ms += suspended_ms;
    waits->still_since_ms += suspended_ms;
    waits->native.since_ms += suspended_ms;
    const int64_t main_cpu_ns = fg_thread_cpu_ns(fg_pid());
    if (main_cpu_ns != waits->main_cpu_ns)
        waits->asleep_since_ms = now_ms;
    waits->main_cpu_ns = main_cpu_ns;
    time_slots(waits, now_ms, suspended_ms);
    if (fg_settings.stall_after_ms)
        follow_caller(waits, now_ms);
    waits->untracked = fg_untracked_progress;
    waits->updated_ms = now_ms;

    choose_wait(waits);
    if (!waits->current.id && fg_settings.stall_after_ms) {
        look_at_native_stack(waits, now_ms);
        waits->current = waits->native;
    }
    waits->is_on_gpu = waits->current.id && is_on_gpu(&waits->current.call);
}

bool fg_waits_include(const struct fg_waits *waits, pid_t thread)
{
    EACH_SLOT(i)
    {
        const struct fg_slot_timer *timer = &waits->slots[i];
        if (fg_call_slots[i].thread == thread && (timer->sequence & 1 || is_polling(timer)))
            return true;
    }
    return waits->native.id && (thread == waits->native.thread || thread == waits->caller);
}

enum fg_outcome fg_wait_outcome(const struct fg_waits *waits, const struct fg_call_wait *wait)
{
    const struct fg_call_slot *slot = wait->slot;
    if (!slot)
        return wait->id == waits->native.id ? FG_STILL_WAITING : FG_CLEARED;
    if (__atomic_load_n(&slot->sequence, __ATOMIC_ACQUIRE) != wait->sequence)
        return slot->failed_sequence == wait->sequence + 1 ? FG_FAILED : FG_CLEARED;
    return wait->sequence & 1 || is_polling(&waits->slots[slot - fg_call_slots]) ? FG_STILL_WAITING
                                                                                 : FG_CLEARED;
}
