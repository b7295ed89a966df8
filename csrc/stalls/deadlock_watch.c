#include "stalls/deadlock_watch.h"

#include "loader/real.h"
#include "output/enter.h"
#include "threads/observer.h"
#include "threads/trip.h"

/* A deadlock is claimed before its record is written, so one signal may come too early. */
#define SIGNALS_FOR_A_CLAIM 3

static int signal_number;

void fg_deadlock_watch_set_signal(int number)
{
    signal_number = number;
}

static void signal_if_claimed(void)
{
    static int64_t claims;
    static int signals_left;
    FG_SCOPED const struct fg_held held = fg_enter();
    const int64_t claims_now = fg_deadlock_claim_count();
    signals_left = claims_now > claims ? SIGNALS_FOR_A_CLAIM : signals_left - (signals_left > 0);
    claims = claims_now;
    /* If the job has reset the handler, the signal would kill it. */
    struct sigaction action;
    if (signals_left && fg_real_sigaction(signal_number, NULL, &action) == 0 &&
        action.sa_handler != SIG_DFL)
        syscall(SYS_tgkill, held.pid, held.pid, signal_number);
}

void fg_deadlock_watch_tick(void)
{
    static int64_t due_ms;
    const int64_t now_ms = fg_uptime_ms();
    if (now_ms < due_ms)
        return;
    due_ms = now_ms + FG_LOOK_INTERVAL_MS;
    fg_deadlocks_look(fg_record_commit, true);
    if (signal_number)
        signal_if_claimed();
}
