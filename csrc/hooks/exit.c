#include "hooks/exit.h"

#include <stdlib.h>

#include "adapters/cuda.h"
#include "output/enter.h"
#include "stacks/native/stack.h"
#include "threads/observer.h"
#include "threads/trip.h"

/* A child that ends well was not deadlocked, and may end before an observer looks again. But a
 * DataLoader's worker exits with 0 from its handler of SIGTERM, however stuck it is. */
static void withdraw_deadlock(const struct fg_inheritance *child)
{
    static struct fg_native_stack stack;
    FG_SCOPED const struct fg_held held = fg_enter();
    if (!fg_deadlock_is_claimed(child))
        return;
    fg_native_capture(&stack);
    struct fg_text *record = stack.is_in_signal_handler ? NULL : fg_deadlock_withdraw(child);
    if (record)
        fg_record_commit(record);
}

FG_RUN_BY_CHILD void fg_exit_note(int status)
{
    const struct fg_inheritance *child = fg_inheritance_own();
    if (child && !status && fg_uptime_ms() - child->forked_ms > FG_LOOK_INTERVAL_MS &&
        !fg_lock_is_held_here())
        withdraw_deadlock(child);
    fg_cuda_note_exit(status);
}

static void on_exit_with(int status, void *unused)
{
    (void)unused;
    fg_exit_note(status);
}

void fg_exit_watch(void)
{
    on_exit(on_exit_with, NULL);
}
