/* Samples are taken in a signal handler. A signal sent by another thread could interrupt a system
 * call, so it comes from a timer on the thread's own user-mode CPU time. That timer expires only in
 * a clock tick that finds the thread in user code, and the handler runs before the code resumes. */
#include "stacks/native/sampler.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "base/procfs.h"
#include "base/seccomp.h"
#include "loader/real.h"

#define SAMPLE_SIGNAL SIGURG /* Ignored by default, so a late one is harmless. */
#define MAX_WAIT_MS 500      /* On a loaded host, a runnable thread can wait long for a CPU. */
#define COPY_CHUNK 4096u
#define RED_ZONE 128 /* Unwind rules in an epilogue still refer to the popped slots. */

/* The kernel's encoding of a thread's CPUCLOCK_VIRT. */
#define USER_TIME_CLOCK(thread) ((clockid_t)(~(unsigned)(thread) << 3 | 4 | 1))

/* A slot's state is one of these, or the id of the thread that is to fill it. */
enum {
    FREE = 0,
    FILLING = -1,
    FILLED = -2,
};

static struct slot {
    pid_t state, thread;
    int timer;
} slots[FG_MAX_SAMPLES];
static struct fg_sample *samples; /* one for each slot */

/* The kernel's struct sigaction, so that the job's disposition is restored exactly. */
struct disposition {
    void *handler;
    uint64_t flags, restorer, mask;
};

static pid_t state_of(const struct slot *slot)
{
    return __atomic_load_n(&slot->state, __ATOMIC_ACQUIRE);
}

static bool change_state(struct slot *slot, pid_t from, pid_t to)
{
    return __atomic_compare_exchange_n(&slot->state, &from, to, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

static struct fg_registers registers_in(const mcontext_t *context)
{
#if defined(__x86_64__)
    static const uint8_t order[] = {REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI,
                                    REG_RBP, REG_RSP, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                    REG_R12, REG_R13, REG_R14, REG_R15};
    struct fg_registers registers = {.next_instruction = (uintptr_t)context->gregs[REG_RIP]};
    for (unsigned i = 0; i < FG_COUNT(order); i++)
        fg_register_set(&registers, i, (uintptr_t)context->gregs[order[i]]);
#else
    struct fg_registers registers = fg_registers_at(context->sp, context->pc);
    for (unsigned i = 0; i < FG_COUNT(context->regs); i++)
        fg_register_set(&registers, i, context->regs[i]);
#endif
    return registers;
}

static void fill(struct fg_sample *sample, const ucontext_t *context)
{
    sample->registers = registers_in(&context->uc_mcontext);
    struct fg_stack_copy *stack = &sample->stack;
    stack->start = sample->registers.values[FG_STACK_POINTER] - RED_ZONE;
    for (stack->size = 0;;) {
        const size_t part = COPY_CHUNK - (stack->start + stack->size) % COPY_CHUNK;
        if (part > sizeof stack->bytes - stack->size ||
            !fg_peek(stack->bytes + stack->size, stack->start + stack->size, part))
            return;
        stack->size += part;
    }
}

static void on_signal(int number, siginfo_t *details, void *context)
{
    (void)number;
    (void)details;
    const int saved_errno = errno;
    const pid_t self = fg_tid();
    for (size_t i = 0; i < FG_COUNT(slots); i++) {
        if (change_state(&slots[i], self, FILLING)) {
            fill(&samples[i], context);
            change_state(&slots[i], FILLING, FILLED);
        }
    }
    errno = saved_errno;
}

static bool swap_disposition(const struct disposition *next, struct disposition *previous)
{
    return syscall(SYS_rt_sigaction, SAMPLE_SIGNAL, next, previous, sizeof next->mask) == 0;
}

static bool install_handler(struct disposition *original)
{
    int (*set_action)(int, const struct sigaction *, struct sigaction *) =
        fg_real(FG_REAL_SIGACTION);
    if (!set_action || !swap_disposition(NULL, original))
        return false;
    if (original->handler == (void *)on_signal) /* This process was forked during sampling. */
        *original = (struct disposition){0};
    if (original->handler != (void *)SIG_DFL)
        return false;

    struct sigaction ours = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
    struct sigaction replaced;
    /* Block all signals: a handler of the job's could longjmp out of ours. */
    memset(&ours.sa_mask, 0xff, sizeof ours.sa_mask);
    if (set_action(SAMPLE_SIGNAL, &ours, &replaced) != 0)
        return false;
    if (replaced.sa_handler == SIG_DFL || replaced.sa_sigaction == on_signal)
        return true;
    set_action(SAMPLE_SIGNAL, &replaced, NULL); /* The job installed a handler just now. */
    return false;
}

static bool is_handler_installed(void)
{
    struct disposition now;
    return swap_disposition(NULL, &now) && now.handler == (void *)on_signal;
}

static void restore_handler(const struct disposition *original)
{
    struct disposition replaced;
    if (is_handler_installed() && swap_disposition(original, &replaced) &&
        replaced.handler != (void *)on_signal)
        swap_disposition(&replaced, NULL);
}

/* A blocked signal would stay pending, and later interrupt a ppoll or be returned by a sigwait. */
static bool is_signal_unblocked(pid_t thread)
{
    static const char label[] = "\nSigBlk:\t";
    static char status[8192];
    fg_read_file(fg_proc_path(0, thread, "status").text, status, sizeof status);
    const char *field = strstr(status, label);
    return field && !(fg_parse_hex(field + strlen(label), NULL) >> (SAMPLE_SIGNAL - 1) & 1);
}

static void arm(struct slot *slot, pid_t thread)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SAMPLE_SIGNAL};
    event._sigev_un._tid = thread;
    const struct itimerspec immediately = {.it_value.tv_nsec = 1};
    if (!is_signal_unblocked(thread) || state_of(slot) != FREE ||
        syscall(SYS_timer_create, USER_TIME_CLOCK(thread), &event, &slot->timer) != 0)
        return;
    slot->thread = thread;
    change_state(slot, FREE, thread);
    syscall(SYS_timer_settime, slot->timer, 0, &immediately, NULL);
}

static bool is_pending(const struct slot *slot)
{
    struct fg_task task;
    return slot->thread && state_of(slot) != FILLED && fg_task_read(0, slot->thread, &task) &&
           task.state == 'R';
}

static void await_samples(size_t count)
{
    const struct timespec pause = {.tv_nsec = 1000000};
    const int64_t deadline = fg_uptime_ms() + MAX_WAIT_MS;
    for (size_t done = 0; done < count && fg_uptime_ms() < deadline && is_handler_installed();) {
        if (is_pending(&slots[done]))
            syscall(SYS_nanosleep, &pause, NULL);
        else
            done++;
    }
}

void fg_samples_take(const pid_t *threads, size_t count)
{
    /* A delayed handler may still be filling its slot. That slot is skipped this time. */
    for (struct slot *slot = slots; slot < slots + FG_COUNT(slots); slot++) {
        change_state(slot, FILLED, FREE);
        slot->thread = 0;
    }
    struct disposition original;
    if (count && !samples)
        samples = fg_map(FG_MAX_SAMPLES * sizeof *samples);
    if (!count || !samples || !fg_seccomp_allows(FG_CALL_TIMERS) || !install_handler(&original))
        return;
    for (size_t i = 0; i < count; i++)
        arm(&slots[i], threads[i]);
    await_samples(count);
    for (struct slot *slot = slots; slot < slots + count; slot++) {
        if (slot->thread) {
            syscall(SYS_timer_delete, slot->timer);
            change_state(slot, slot->thread, FREE);
        }
    }
    restore_handler(&original);
}

const struct fg_sample *fg_sample_of(pid_t thread)
{
    for (size_t i = 0; i < FG_COUNT(slots); i++) {
        if (slots[i].thread == thread && state_of(&slots[i]) == FILLED)
            return &samples[i];
    }
    return NULL;
}
