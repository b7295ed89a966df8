#include "threads/locks.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <string.h>

#include "base/procfs.h"
#include "stacks/memory.h"
#include "stacks/python/interpreter.h"

#define MUTEX_IS_CONTENDED 2
#define MAX_FRAME_BYTES 1024
#define MAX_REFERENCES (1 << 20)

/* glibc uses at most the first half of a sem_t, so its last word can hold a thread's id. */
#define HOLDER_OFFSET (sizeof(sem_t) - sizeof(pid_t))

#define EACH_ACQUIRE(X) X(sem_trywait) X(sem_wait) X(sem_timedwait) X(sem_clockwait)

#define AS_WRAPPER(name)                                                                           \
    static int (*real_##name)(char *semaphore, fg_word b, fg_word c);                              \
    static int wrap_##name(char *semaphore, fg_word b, fg_word c)                                  \
    {                                                                                              \
        const int result = real_##name(semaphore, b, c);                                           \
        if (result == 0)                                                                           \
            *(pid_t *)(semaphore + HOLDER_OFFSET) = fg_own_thread_id();                            \
        return result;                                                                             \
    }
EACH_ACQUIRE(AS_WRAPPER)

void fg_locks_track_holders(void)
{
    static bool is_tried;
    if (is_tried)
        return;
    is_tried = true;
#define REBIND(name) fg_python_rebind(#name, wrap_##name, (void **)&real_##name);
    EACH_ACQUIRE(REBIND)
}

/* From 3.13 a thread that waits for a PyMutex sleeps on a semaphore on its own stack, which follows
 * the mutex's address. Returns the object of this type that the mutex starts, or 0. */
static uintptr_t awaited_object(const struct fg_blocked *wait, const char *type_name)
{
    const struct fg_python_layout *layout = fg_target_python()->layout;
    const uintptr_t futex = wait->arguments[0];
    if (!layout || futex - wait->stack_pointer > MAX_FRAME_BYTES)
        return 0;
    const uintptr_t mutex = fg_word_at(futex - sizeof futex, false);
    const uintptr_t type = fg_word_at(mutex - sizeof mutex, false);
    char name[16];
    const bool is_of_type =
        fg_peek_string(name, fg_word_at(type + layout->object_size + 8, false), sizeof name) &&
        strcmp(name, type_name) == 0;
    return is_of_type ? mutex - layout->object_size : 0;
}

const struct fg_thread *fg_lock_lost_holder(const struct fg_inheritance *child,
                                            const struct fg_blocked *wait)
{
    const uintptr_t futex = wait->arguments[0], reentrant = awaited_object(wait, "_thread.RLock");
    const uintptr_t pthread =
        reentrant ? fg_word_at(reentrant + fg_target_python()->layout->object_size + 8, false) : 0;
    const bool is_mutex = (int)wait->arguments[2] == MUTEX_IS_CONTENDED;
    const bool is_semaphore =
        !(int)wait->arguments[2] && futex - wait->stack_pointer > MAX_FRAME_BYTES;
    const pid_t id = is_mutex ? fg_int_at(futex + offsetof(pthread_mutex_t, __data.__owner), false)
                     : is_semaphore ? fg_int_at(futex + HOLDER_OFFSET, false)
                                    : 0;
    const struct fg_thread *holder = NULL;
    for (size_t i = 0; i < child->table->thread_count; i++) {
        const struct fg_thread *thread = &child->table->threads[i];
        if (thread->state != FG_THREAD_LIVE ||
            !(pthread ? thread->pthread == pthread : id && thread->id == id))
            continue;
        if (!fg_thread_is_lost(thread, child->pid)) /* A new thread reuses a lost one's stack. */
            return NULL;
        holder = thread;
    }
    return holder;
}

bool fg_lock_is_inherited(const struct fg_blocked *wait, pid_t parent)
{
    const uintptr_t lock = awaited_object(wait, "_thread.lock");
    const int memory = lock ? fg_open(fg_proc_path(parent, 0, "mem").text, O_RDONLY) : -1;
    if (memory < 0)
        return false;
    const size_t size = fg_target_python()->layout->object_size, type = size / sizeof lock - 1;
    uintptr_t header[4];
    const bool is_read = fg_read_at(memory, header, size, lock) == (ssize_t)size;
    fg_close(memory);
    /* In a freed object, the allocator's pointer replaces the count of references or the owner. */
    const bool is_live = fg_target_python()->is_free_threaded
                             ? header[1] >> 32 || header[2] >> 2
                             : header[0] && header[0] < MAX_REFERENCES;
    return is_read && is_live && header[type] == fg_word_at(lock + size - sizeof lock, false);
}
