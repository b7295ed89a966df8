#include "stacks/calling_thread.h"

#include "stacks/python/stack.h"
#include "stacks/python/threads.h"
#include "stacks/waits.h"

#define MAX_THREADS 1024

/* Further out lie the frames of other libraries, and words that old calls left behind. */
#define SEARCHED_STACK_BYTES 2048

static bool is_blocked_in(uintptr_t thread, const struct fg_extent *library)
{
    const pid_t id = fg_python_thread_id(thread);
    struct fg_blocked blocked;
    if (!id || !fg_blocked_read(0, id, &blocked))
        return false;
    uintptr_t words[32];
    for (size_t done = 0; done < SEARCHED_STACK_BYTES; done += sizeof words) {
        if (!fg_peek(words, blocked.stack_pointer + done, sizeof words))
            return false;
        for (size_t i = 0; i < FG_COUNT(words); i++) {
            if (words[i] >= library->start && words[i] < library->data_start)
                return true;
        }
    }
    return false;
}

uintptr_t fg_python_thread_behind(const struct fg_native_stack *stack)
{
    struct fg_extent library;
    const int own = fg_native_first_own_frame(stack);
    const bool has_library = own >= 0 && fg_object_at(stack->frames[own].address, &library);

    uintptr_t thread = fg_python_first_thread();
    for (int seen = 0; thread && seen < MAX_THREADS; seen++) {
        const uintptr_t older = fg_python_next_thread(thread);
        if (!older || (has_library && is_blocked_in(thread, &library)))
            break;
        thread = older;
    }
    return thread;
}
