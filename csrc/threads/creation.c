#include "threads/creation.h"

#include <pthread.h>

#include "loader/dynamic.h"
#include "output/enter.h"
#include "threads/locks.h"
#include "threads/starts.h"

#define HASHED_FRAMES 64

/* The starts of recent calls, so that a known one needs no lock and no stack walk. Each word is a
 * hash of the call, with the start in its lowest bits. */
static uint64_t known_calls[64];
#define START_BITS UINT64_C(0xffff)

/* These two are looked up, not linked: they moved to libc under a new symbol version. */
static int (*set_specific)(pthread_key_t key, const void *value);
static pthread_key_t exit_key;

static FG_THREAD_LOCAL uint16_t own_start;

static void on_thread_exit(void *entry)
{
    struct fg_thread *thread = entry;
    /* A fork may have changed our id, and a census may have given the entry to another thread. */
    if (thread->id == fg_own_thread_id())
        fg_thread_set_state(thread, FG_THREAD_ENDED);
}

static bool set_up(void)
{
    if (set_specific)
        return true;
    int (*create_key)(pthread_key_t *key, void (*destructor)(void *)) =
        (void *)fg_lookup("pthread_key_create", false);
    if (fg_thread_table_create() && create_key && create_key(&exit_key, on_thread_exit) == 0)
        set_specific = (void *)fg_lookup("pthread_setspecific", false);
    return set_specific;
}

/* -1 if threads cannot be tracked. */
static int find_start(uintptr_t routine, uintptr_t caller)
{
    const uint64_t seed = fg_hash_number(fg_hash_number(routine, caller), own_start);
    const uint64_t call = fg_python_quick_hash(seed, HASHED_FRAMES) & ~START_BITS;
    uint64_t *known = &known_calls[(call >> 32) % FG_COUNT(known_calls)];
    const uint64_t entry = __atomic_load_n(known, __ATOMIC_ACQUIRE);
    if (entry && (entry & ~START_BITS) == call)
        return entry & START_BITS;

    FG_SCOPED const struct fg_held held = fg_enter();
    if (!set_up())
        return -1;
    const uint16_t start = fg_start_here(routine, own_start);
    if (fg_threads->starts[start].is_python)
        fg_locks_track_holders();
    /* Every library's std::thread has the same routine and caller. */
    struct fg_extent extent;
    if (fg_object_at(routine, &extent) && !fg_is_language_library(&extent.object))
        __atomic_store_n(known, call | start, __ATOMIC_RELEASE);
    return start;
}

/* The routine is a tail call, so the thread's stack has no frame of ours. */
static void *run_thread(void *entry)
{
    struct fg_thread *thread = entry;
    own_start = thread->start;
    thread->pthread = pthread_self();
    __atomic_store_n(&thread->id, fg_own_thread_id(), __ATOMIC_RELEASE);
    set_specific(exit_key, thread);
    return thread->routine(thread->argument);
}

int fg_thread_create(fg_thread_creator *real, uintptr_t caller, uintptr_t *pthread,
                     const void *attributes, fg_thread_routine *routine, void *argument)
{
    const int start = find_start((uintptr_t)routine, caller);
    struct fg_thread *thread = start < 0 ? NULL : fg_thread_claim((uint16_t)start);
    if (!thread)
        return real(pthread, attributes, routine, argument);
    thread->routine = routine;
    thread->argument = argument;
    fg_thread_set_state(thread, FG_THREAD_LIVE);
    const int failure = real(pthread, attributes, run_thread, thread);
    if (failure)
        fg_thread_set_state(thread, FG_THREAD_ENDED);
    return failure;
}
