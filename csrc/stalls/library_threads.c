#include "stalls/library_threads.h"

#include <string.h>

#include "base/procfs.h"
#include "output/enter.h"
#include "threads/table.h"

#define MAX_THREADS 1024

static struct threads {
    size_t count;
    pid_t ids[MAX_THREADS];
} before_start, of_libraries;
static int open_starts;

static bool contains(const struct threads *threads, pid_t id)
{
    for (size_t i = 0; i < threads->count; i++) {
        if (threads->ids[i] == id)
            return true;
    }
    return false;
}

void fg_library_threads_before_start(void)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    if (!open_starts++)
        before_start.count = fg_threads_list(0, before_start.ids, MAX_THREADS);
}

void fg_library_threads_after_start(void)
{
    static struct threads now;
    FG_SCOPED const struct fg_held held = fg_enter();
    now.count = fg_threads_list(0, now.ids, MAX_THREADS);
    size_t kept = 0;
    for (size_t i = 0; i < now.count; i++) {
        if (fg_is_library_thread(now.ids[i]))
            now.ids[kept++] = now.ids[i];
    }
    now.count = kept;
    of_libraries = now;
    open_starts -= open_starts > 0;
}

static bool is_of_a_runtime_that_polls(pid_t id)
{
    for (size_t i = 0; fg_threads && i < fg_threads->thread_count; i++) {
        const struct fg_thread *thread = &fg_threads->threads[i];
        const char *runtime = fg_threads->starts[thread->start].runtime;
        if (thread->state == FG_THREAD_LIVE && thread->id == id)
            return fg_is_among("CUDA MPI ", runtime, strlen(runtime)) ||
                   fg_starts_with(runtime, "libnccl");
    }
    return false;
}

bool fg_is_library_thread(pid_t thread)
{
    return is_of_a_runtime_that_polls(thread) || contains(&of_libraries, thread) ||
           (open_starts && !contains(&before_start, thread));
}
