#include "threads/inheritance.h"

#include <string.h>

#include "base/process.h"
#include "loader/dynamic.h"
#include "loader/target_process.h"
#include "threads/starts.h"

#define LAYOUT (sizeof(struct fg_thread_table) << 16 | sizeof(struct fg_site_details))

FG_EXPORT struct fg_inheritance forkguard_inheritance FG_WRITTEN_AT_FORK(2);

FG_RUN_BY_CHILD void fg_inheritance_begin(const struct fg_site *site)
{
    if (site && site->details)
        forkguard_inheritance = (struct fg_inheritance){
            LAYOUT,     fg_pid(),      fg_process.pid, fg_process.place.rank, fg_uptime_ms(),
            fg_threads, site->details, site->record,   site->record_length};
}

FG_RUN_BY_CHILD const struct fg_inheritance *fg_inheritance_own(void)
{
    const pid_t pid = forkguard_inheritance.pid;
    return pid && pid == fg_pid() ? &forkguard_inheritance : NULL;
}

static bool copy_table(struct fg_thread_table *copy, const struct fg_thread_table *table)
{
    if (!fg_peek(copy, (uintptr_t)table, offsetof(struct fg_thread_table, threads)) ||
        copy->thread_count > FG_MAX_THREADS || copy->start_count > FG_MAX_STARTS)
        return false;
    bool is_whole =
        fg_peek(copy->threads, (uintptr_t)table->threads,
                copy->thread_count * sizeof *copy->threads) &&
        fg_peek(copy->starts, (uintptr_t)table->starts, copy->start_count * sizeof *copy->starts);
    for (size_t i = 0; i < copy->thread_count; i++)
        is_whole &= copy->threads[i].start < copy->start_count;
    return is_whole;
}

const struct fg_inheritance *fg_inheritance_of_target(void)
{
    static struct fg_inheritance child;
    static struct fg_thread_table *copy;
    const struct fg_target *target = fg_other_process();
    const uintptr_t address = target && target->shim.name
                                  ? fg_object_lookup(&target->shim, "forkguard_inheritance", false)
                                  : 0;
    if (!address || !fg_peek(&child, address, sizeof child) || child.layout != LAYOUT ||
        !(copy = copy ?: fg_map(sizeof *copy)) || !copy_table(copy, child.table))
        return NULL;
    child.table = copy;
    return &child;
}

const uint16_t *fg_inheritance_count_lost(const struct fg_inheritance *child)
{
    static uint16_t counts[FG_MAX_STARTS];
    memset(counts, 0, sizeof counts);
    for (size_t i = 0; i < child->table->thread_count; i++) {
        const struct fg_thread *thread = &child->table->threads[i];
        counts[thread->start] += fg_thread_is_lost(thread, child->pid);
    }
    return counts;
}

int fg_inheritance_find_start(const struct fg_inheritance *child, const char *runtime)
{
    const uint16_t *counts = fg_inheritance_count_lost(child);
    int best = -1, best_weight = 0;
    for (size_t i = 0; i < child->table->start_count; i++) {
        const struct fg_start *start = &child->table->starts[i];
        if (!counts[i] || strcmp(start->runtime, runtime) != 0 || !fg_start_arms(start))
            continue;
        /* A library's import starts its helpers, and its first use starts its pool. */
        const int weight = counts[i] + (start->is_in_import || start->is_unseen ? 0 : UINT16_MAX);
        if (weight > best_weight) {
            best = (int)i;
            best_weight = weight;
        }
    }
    return best;
}
