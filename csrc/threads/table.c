#include "threads/table.h"

#include <string.h>

/* Past this count a new start loses its line, so that there is room for every runtime. */
#define MAX_STARTS_WITH_LINES (FG_MAX_STARTS - 64)

struct fg_thread_table *fg_threads;
static FG_THREAD_LOCAL pid_t own_id;

bool fg_thread_table_create(void)
{
    struct fg_thread_table *table = fg_threads ? NULL : fg_map(sizeof *table);
    if (table) {
        fg_copy(table->starts[0].runtime, sizeof table->starts[0].runtime, "an unknown library");
        table->starts[0].is_unseen = true;
        table->start_count = 1;
        __atomic_store_n(&fg_threads, table, __ATOMIC_RELEASE);
    }
    return fg_threads;
}

static void raise_thread_count(size_t wanted)
{
    size_t count = __atomic_load_n(&fg_threads->thread_count, __ATOMIC_RELAXED);
    while (count < wanted && !__atomic_compare_exchange_n(&fg_threads->thread_count, &count, wanted,
                                                          true, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
}

struct fg_thread *fg_thread_claim(uint16_t start)
{
    for (size_t i = 0; i < FG_MAX_THREADS; i++) {
        struct fg_thread *thread = &fg_threads->threads[i];
        uint8_t state = __atomic_load_n(&thread->state, __ATOMIC_RELAXED);
        if (state == FG_THREAD_ENDED &&
            __atomic_compare_exchange_n(&thread->state, &state, FG_THREAD_CLAIMED, false,
                                        __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
            thread->is_exempt = false;
            thread->pthread = thread->id = thread->attempts = 0;
            thread->routine = NULL;
            thread->start = start;
            thread->process = fg_pid();
            raise_thread_count(i + 1);
            return thread;
        }
    }
    return NULL;
}

void fg_thread_set_state(struct fg_thread *thread, enum fg_thread_state state)
{
    __atomic_store_n(&thread->state, state, __ATOMIC_RELEASE);
    __atomic_add_fetch(&fg_threads->generation, 1, __ATOMIC_RELEASE);
}

bool fg_thread_is_lost(const struct fg_thread *thread, pid_t pid)
{
    return thread->state == FG_THREAD_LIVE && thread->process != pid && !thread->is_exempt;
}

static bool is_same_start(const struct fg_start *one, const struct fg_start *other, bool by_line)
{
    return strcmp(one->runtime, other->runtime) == 0 && one->is_python == other->is_python &&
           one->is_main == other->is_main && one->is_in_import == other->is_in_import &&
           one->is_unseen == other->is_unseen &&
           (by_line ? one->where.line == other->where.line &&
                          strcmp(one->where.file, other->where.file) == 0 &&
                          strcmp(one->target, other->target) == 0
                    : !one->where.file[0] && !one->target[0]);
}

uint16_t fg_start_intern(const struct fg_start *start)
{
    const size_t count = fg_threads->start_count;
    const bool has_room = count < MAX_STARTS_WITH_LINES;
    for (size_t i = 1; i < count; i++) {
        if (is_same_start(&fg_threads->starts[i], start, true) ||
            (!has_room && is_same_start(&fg_threads->starts[i], start, false)))
            return (uint16_t)i;
    }
    if (count == FG_MAX_STARTS)
        return 0;
    struct fg_start *copy = &fg_threads->starts[count];
    memcpy(copy, start, offsetof(struct fg_start, where));
    if (has_room)
        fg_frame_copy(&copy->where, &start->where);
    else
        copy->caller_count = copy->target[0] = 0;
    return (uint16_t)fg_threads->start_count++;
}

pid_t fg_own_thread_id(void)
{
    return own_id ?: (own_id = fg_tid());
}

FG_RUN_BY_CHILD void fg_own_thread_id_forget(void)
{
    own_id = 0;
}
