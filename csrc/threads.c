#include "threads.h"

#include <string.h>
#include <time.h>

#include "dynamic.h"
#include "python_stack.h"

#define MAX_THREADS 1024

/* Further out lie the frames of other libraries, and words that old calls left behind. */
#define SEARCHED_STACK_BYTES 2048

static pid_t kernel_id_of(uintptr_t pthread)
{
    /* Looked up, not linked: it moved from libpthread to libc, under a new symbol version. */
    static int (*get_cpu_clock)(uintptr_t pthread, clockid_t *clock);
    if (!get_cpu_clock)
        get_cpu_clock = (void *)fg_lookup("pthread_getcpuclockid", false);

    char is_mapped;
    clockid_t clock;
    if (!get_cpu_clock || !fg_peek(&is_mapped, pthread, 1) || get_cpu_clock(pthread, &clock) != 0)
        return 0;
    return ~(clock >> 3); /* The kernel's encoding of a thread's CPU clock. */
}

/* 0 unless the thread is blocked. Its "syscall" file then ends with "0xSP 0xPC". */
static uintptr_t stack_pointer_of(pid_t thread)
{
    char path[64], line[256];
    struct fg_text text = FG_TEXT(path);
    fg_text_add(&text, "/proc/self/task/");
    fg_text_number(&text, thread);
    fg_text_add(&text, "/syscall");

    char *last = fg_read_file(path, line, sizeof line) ? strrchr(line, ' ') : NULL;
    if (!last)
        return 0;
    *last = '\0';
    const char *field = strrchr(line, 'x');
    return field ? fg_parse_hex(field + 1, NULL) : 0;
}

static bool is_blocked_in(uintptr_t thread, const struct fg_extent *library)
{
    const uintptr_t top = stack_pointer_of(kernel_id_of(fg_python_pthread_of(thread)));
    uintptr_t words[32];
    for (size_t done = 0; top && done < SEARCHED_STACK_BYTES; done += sizeof words) {
        if (!fg_peek(words, top + done, sizeof words))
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
