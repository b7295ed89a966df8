#include "stacks/python/threads.h"

#include "loader/dynamic.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/stack.h"

#define MOST_THREADS 8192
#define SEARCHED_RUNTIME_WORDS 256
#define SEARCHED_INTERPRETER_BYTES 16384

/* Where glibc kept a thread's id up to 2.33. Later ones say where, for debuggers. */
#if defined(__x86_64__)
#define OLD_THREAD_ID_OFFSET 0x2d0
#else
#define OLD_THREAD_ID_OFFSET 0xd0
#endif

/* How a thread state starts, from 3.4 on. */
struct links {
    uintptr_t newer, older, interpreter;
};

pid_t fg_python_thread_id(uintptr_t thread)
{
    static struct {
        uint32_t bits, count, offset;
    } field;
    if (!field.offset && !fg_peek(&field, fg_lookup("_thread_db_pthread_tid", false), sizeof field))
        field.offset = OLD_THREAD_ID_OFFSET;
    pid_t id;
    return fg_peek(&id, fg_python_pthread_of(thread) + field.offset, sizeof id) && id > 0 ? id : 0;
}

static bool may_be_pointer(uintptr_t word)
{
    return word >= 0x10000 && word % sizeof word == 0;
}

/* The head of the list that holds this thread state, or 0 if it is none of the interpreter's. */
static uintptr_t newest_from(uintptr_t thread, uintptr_t interpreter)
{
    struct links links;
    for (uintptr_t steps = 0, older = 0; steps < MOST_THREADS; steps++) {
        if (!fg_peek(&links, thread, sizeof links) || links.interpreter != interpreter ||
            (older && links.older != older))
            return 0;
        if (!links.newer)
            return fg_python_thread_id(thread) || links.older ? thread : 0;
        older = thread;
        thread = links.newer;
    }
    return 0;
}

static uintptr_t newest_thread_of(uintptr_t interpreter)
{
    uintptr_t words[32];
    for (size_t done = 0; may_be_pointer(interpreter) && done < SEARCHED_INTERPRETER_BYTES &&
                          fg_peek(words, interpreter + done, sizeof words);
         done += sizeof words) {
        for (size_t i = 0; i < FG_COUNT(words); i++) {
            const uintptr_t newest =
                may_be_pointer(words[i]) ? newest_from(words[i], interpreter) : 0;
            if (newest)
                return newest;
        }
    }
    return 0;
}

/* These structures change even between patch releases, so they are searched: an interpreter is
 * what points to a thread state that points back. */
static uintptr_t newest_thread(void)
{
    const struct fg_python *python = fg_target_python();
    if (!python->layout)
        return 0;
    if (!python->runtime)
        return python == &fg_python ? fg_python_first_thread() : 0;

    static uintptr_t words[SEARCHED_RUNTIME_WORDS];
    if (!fg_peek(words, python->runtime, sizeof words))
        return 0;
    for (size_t i = 0; i + 1 < FG_COUNT(words); i++) {
        const uintptr_t newest = newest_thread_of(words[i]);
        if (!newest)
            continue;
        /* The newest interpreter comes first, and the main one next. */
        const uintptr_t of_main = words[i + 1] == words[i] ? 0 : newest_thread_of(words[i + 1]);
        return of_main ? of_main : newest;
    }
    return 0;
}

void fg_python_each_thread(void (*visit)(uintptr_t thread, pid_t id, void *context), void *context)
{
    uintptr_t thread = newest_thread();
    for (int seen = 0; thread && seen < MOST_THREADS; seen++) {
        /* One without frames may not have started, and then bears its creator's id. */
        if (fg_python_walk(thread).next)
            visit(thread, fg_python_thread_id(thread), context);
        thread = fg_python_next_thread(thread);
    }
}
