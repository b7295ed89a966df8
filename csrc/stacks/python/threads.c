#include "stacks/python/threads.h"

#include "loader/dynamic.h"
#include "stacks/memory.h"
#include "stacks/python/interpreter.h"
#include "stacks/python/stack.h"

#define MAX_THREADS 8192
#define SEARCHED_RUNTIME_WORDS 256
#define SEARCHED_INTERPRETER_BYTES 16384

/* The offset of tid in struct pthread up to glibc 2.33. Later versions export it for debuggers. */
#if defined(__x86_64__)
#define OLD_THREAD_ID_OFFSET 0x2d0
#else
#define OLD_THREAD_ID_OFFSET 0xd0
#endif

/* The first fields of PyThreadState: prev, next and interp. */
struct links {
    uintptr_t newer, older, interpreter;
};

uintptr_t fg_python_first_thread(void)
{
    void *interpreter =
        fg_python.layout && fg_python.is_initialized() ? fg_python.main_interpreter() : NULL;
    return interpreter ? (uintptr_t)fg_python.first_thread(interpreter) : 0;
}

uintptr_t fg_python_next_thread(uintptr_t thread)
{
    return fg_word_at(thread + FG_PY_THREAD_NEXT, false);
}

pid_t fg_python_thread_id(uintptr_t thread)
{
    static struct {
        uint32_t bits, count, offset;
    } field;
    if (!field.offset && !fg_peek(&field, fg_lookup("_thread_db_pthread_tid", false), sizeof field))
        field.offset = OLD_THREAD_ID_OFFSET;
    const uintptr_t pthread = fg_word_at(thread + fg_target_python()->layout->thread_id, false);
    const pid_t id = fg_int_at(pthread + field.offset, false);
    return id > 0 ? id : 0;
}

static bool may_be_pointer(uintptr_t word)
{
    return word >= 0x10000 && word % sizeof word == 0;
}

/* The head of this thread state's list, or 0 if it is not a thread state of that interpreter. */
static uintptr_t newest_from(uintptr_t thread, uintptr_t interpreter)
{
    struct links links;
    for (uintptr_t steps = 0, older = 0; steps < MAX_THREADS; steps++) {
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

/* _PyRuntime and PyInterpreterState change even in patch releases, so they are searched, not
 * read by offset. An interpreter is recognised by a pointer to a thread state that points back. */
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
        /* interpreters.head is the newest interpreter; interpreters.main follows it. */
        const uintptr_t of_main = words[i + 1] == words[i] ? 0 : newest_thread_of(words[i + 1]);
        return of_main ? of_main : newest;
    }
    return 0;
}

void fg_python_each_thread(void (*visit)(uintptr_t thread, pid_t id))
{
    uintptr_t thread = newest_thread();
    for (int seen = 0; thread && seen < MAX_THREADS; seen++) {
        /* A thread without frames may not have started, and then still has its creator's id. */
        if (fg_python_walk(thread).next)
            visit(thread, fg_python_thread_id(thread));
        thread = fg_python_next_thread(thread);
    }
}
