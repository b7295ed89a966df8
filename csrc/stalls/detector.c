#include "stalls/detector.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "adapters/horovod.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "hooks/lifecycle.h"
#include "output/records.h"
#include "stalls/groups.h"
#include "stalls/hints.h"
#include "stalls/stall_message.h"
#include "stalls/watchdog.h"

#define TICK_MS 200
#define STALLED_STATUS 124 /* as timeout(1) */
/* For every rank to hear the bell, measure itself and write, beyond the time between two polls. */
#define ANSWER_MS 1500

static struct vigil {
    int64_t now_ms, polled_ms, paused_ms;
    const struct fg_standing *standing;
    struct fg_bell bell;
    int64_t older_stall, first_beat; /* That stall predates this process. */
    int64_t ask, answered_ask;

    /* The present stall. */
    int64_t stall, heard_ms, began_ms;
    bool is_sketched, is_answered, was_waiting, is_told_slow;
    int64_t busy_ms; /* when this rank last showed itself slow rather than stuck */
    int64_t busy_token, anyone_busy_ms;
    int64_t ending_ms;

    /* The stall that this rank rang for. */
    struct {
        int64_t stall, since_ms;
        struct fg_waiting waiting; /* none if Horovod's warning made us ring */
    } rung;
} vigil;

/* The more ranks poll one file server, the less often. */
static int64_t poll_ms(void)
{
    const int64_t scaled = fg_watchdog_rank().world_size / 5;
    return scaled < 1500 ? scaled : 1500;
}

static int64_t answer_ms(void)
{
    return poll_ms() + ANSWER_MS;
}

static int64_t waited_ms(void)
{
    const struct fg_waiting *waiting = &vigil.standing->waiting;
    return waiting->mark ? vigil.now_ms - waiting->since_ms : 0;
}

static bool is_waiting(void)
{
    return waited_ms() >= FG_ACTIVITY_WINDOW_MS ||
           (fg_settings.stall_after_ms && waited_ms() >= fg_settings.stall_after_ms);
}

static bool are_peers_out_of_reach(void)
{
    return !fg_roll_is_complete(fg_watchdog_rank().world_size);
}

static bool must_tell(void)
{
    return !fg_roll_has_supervisor() || are_peers_out_of_reach() || fg_records_failure();
}

static void note_stall(int64_t stall, const char *event, int64_t waited, const char *news)
{
    struct fg_text *json = fg_watch_record_begin("stall");
    fg_json_number(json, "stall", stall);
    fg_json_string(json, "event", event);
    fg_json_number(json, "waited_ms", waited);
    fg_record_end(json);
    fg_records_append(json->data, json->length);
    if (must_tell())
        fg_stall_message_event(news, json);
}

static void set_bell(int64_t stall, enum fg_phase phase)
{
    vigil.bell =
        (struct fg_bell){stall, phase, fg_watchdog_rank().rank, vigil.now_ms - vigil.rung.since_ms,
                         fg_group_short_id(vigil.rung.waiting.step.group)};
    fg_bell_write(&vigil.bell);
}

/* At least this long, going by Horovod's warnings; 0 if they have stopped. */
static int64_t warned_ms(void)
{
    struct fg_horovod_warning *warning = &fg_horovod_warning;
    if (vigil.now_ms - warning->last_ms > warning->period_ms + ANSWER_MS && !warning->is_fatal)
        warning->first_ms = 0;
    return warning->first_ms ? warning->last_ms - warning->first_ms + warning->period_ms + 1 : 0;
}

static bool is_ringing(void)
{
    return vigil.bell.phase != FG_QUIET && vigil.bell.stall > vigil.older_stall;
}

static bool is_rank(void)
{
    return fg_watchdog_rank().rank >= 0 || fg_progress_takes_part();
}

static void ring_if_due(void)
{
    const int64_t limit = fg_settings.stall_after_ms, warned = warned_ms();
    const bool is_late = waited_ms() >= limit;
    const bool is_warned = warned && (warned >= limit || !fg_horovod_warning.is_our_period);
    if (vigil.rung.stall || !(is_late || is_warned))
        return;
    fg_bell_read(&vigil.bell);
    /* A bell that rang before this wait began was for another one. */
    const bool is_covered =
        vigil.stall != vigil.bell.stall || !is_late ||
        vigil.heard_ms + FG_ACTIVITY_WINDOW_MS >= vigil.standing->waiting.since_ms;
    if (is_ringing() && (is_covered || vigil.bell.phase == FG_ENDING))
        return;
    int64_t stall = vigil.bell.stall + 1;
    if (!fg_bell_claim(&stall)) {
        /* Its winner is about to ring. If that is past, the next tick tries the next number. */
        vigil.bell = (struct fg_bell){.stall = stall, .phase = FG_QUIET, .rank = -1};
        return;
    }
    const bool has_wait = is_waiting();
    vigil.rung.stall = stall;
    vigil.rung.waiting = has_wait ? vigil.standing->waiting : (struct fg_waiting){0};
    vigil.rung.since_ms = vigil.now_ms - (has_wait ? waited_ms() : warned);
    note_stall(stall, "began", vigil.now_ms - vigil.rung.since_ms, NULL);
    set_bell(stall, FG_RINGING);
}

static void close_rung(enum fg_wait_outcome outcome)
{
    const int64_t stall = vigil.rung.stall, waited = fg_uptime_ms() - vigil.rung.since_ms;
    if (!stall || outcome == FG_STILL_WAITING || vigil.ending_ms)
        return;
    vigil.rung.stall = fg_horovod_warning.first_ms = 0;
    if (outcome == FG_ARRIVED)
        note_stall(stall, "cleared", waited, "the stall has cleared: the job goes on");
    else
        note_stall(stall, "failed", waited, NULL);
    fg_bell_read(&vigil.bell);
    if (vigil.bell.stall == stall && vigil.bell.phase == FG_RINGING)
        set_bell(stall, FG_QUIET);
}

static enum fg_wait_outcome rung_outcome(void)
{
    if (vigil.rung.waiting.mark)
        return fg_waiting_outcome(&vigil.rung.waiting);
    return warned_ms() ? FG_STILL_WAITING : FG_ARRIVED;
}

static struct fg_dump dump_of(enum fg_activity activity)
{
    return (struct fg_dump){.stall = -1,
                            .ask = -1,
                            .now_ms = vigil.now_ms,
                            .standing = vigil.standing,
                            .announced_group = vigil.bell.group,
                            .is_waiting = is_waiting(),
                            .activity = activity};
}

/* Part of a job may work on for long, with calls too far apart for one window to catch. */
static bool keeps_calling(void)
{
    const int64_t called_ms = vigil.standing->quiet_since_ms;
    return fg_calls_total() && called_ms > vigil.began_ms + FG_ACTIVITY_WINDOW_MS &&
           vigil.now_ms - called_ms < fg_settings.stall_after_ms;
}

/* For how long this rank has held the others up with no call of its own. */
static int64_t overdue_ms(void)
{
    const int64_t stalled_ms = vigil.now_ms - vigil.heard_ms + fg_settings.stall_after_ms;
    const int64_t quiet_ms = vigil.now_ms - vigil.standing->quiet_since_ms;
    return quiet_ms < stalled_ms ? quiet_ms : stalled_ms;
}

static void answer_bell(enum fg_activity measured)
{
    const enum fg_activity activity =
        measured == FG_IDLE && keeps_calling() ? FG_CALLING : measured;
    struct fg_dump dump = dump_of(activity);
    const bool is_slow = !dump.is_waiting && overdue_ms() < fg_activity_patience_ms(activity);
    if (is_slow)
        vigil.busy_ms = vigil.now_ms;
    if (is_slow || keeps_calling())
        fg_token_write(FG_BUSY_FILE, fg_now_microseconds());
    const bool has_stopped = vigil.is_told_slow && vigil.now_ms - vigil.busy_ms >= ANSWER_MS / 2;
    const bool has_news = has_stopped || dump.is_waiting != vigil.was_waiting;
    if (vigil.is_answered && (is_slow || !has_news))
        return;
    dump.stall = vigil.stall;
    dump.is_overdue = !dump.is_waiting && !is_slow && activity > FG_IDLE;
    fg_dump_record(&dump);
    if (must_tell())
        fg_stall_message_dump(&dump, &vigil.bell);
    vigil.is_answered = true;
    vigil.was_waiting = dump.is_waiting;
    vigil.is_told_slow = is_slow;
}

/* The stall may clear before this rank has measured itself. */
static void sketch(void)
{
    struct fg_dump dump = dump_of(FG_STILL_MEASURING);
    dump.stall = vigil.stall;
    fg_dump_record(&dump);
    vigil.is_sketched = true;
}

/* Some waits give the others no way to say that they are only slow. */
static int64_t least_wait_ms(void)
{
    if (fg_bell_is_lost())
        return fg_activity_patience_ms(FG_COMPUTING);
    const bool is_starting = is_waiting() && vigil.standing->waiting.step.kind == FG_START;
    return is_starting ? fg_activity_patience_ms(FG_SPINNING) : fg_settings.stall_after_ms;
}

static void decide_on_ending(void)
{
    const int64_t token = fg_token_read(FG_BUSY_FILE), limit = least_wait_ms();
    if (token != vigil.busy_token)
        vigil.anyone_busy_ms = vigil.now_ms;
    vigil.busy_token = token;
    /* Only a fresh warning shows that its stall still holds. */
    const bool is_warned = warned_ms() >= limit &&
                           vigil.now_ms - fg_horovod_warning.last_ms <= answer_ms() + ANSWER_MS;
    if (vigil.now_ms - vigil.anyone_busy_ms < answer_ms() || !(waited_ms() >= limit || is_warned))
        return;
    fg_bell_read(&vigil.bell);
    if (vigil.bell.phase != FG_RINGING)
        return;
    set_bell(vigil.bell.stall, FG_ENDING);
    note_stall(vigil.stall, "ended", waited_ms() ?: warned_ms(),
               "ending the job, as --kill-on-stall asks");
}

static void end_rank(void)
{
    static pid_t descendants[1024];
    const size_t count = fg_descendants_list(0, descendants, FG_COUNT(descendants));
    for (size_t i = 0; i < count; i++)
        syscall(SYS_kill, descendants[i], SIGKILL);
    if (are_peers_out_of_reach())
        fg_watchdog_ask_launcher_to_abort();
    syscall(SYS_exit_group, STALLED_STATUS);
}

static bool is_hint_due(void)
{
    return fg_hint_is_due(vigil.standing, vigil.now_ms) && !is_waiting() && !is_ringing() &&
           are_peers_out_of_reach();
}

static void poll_files(void)
{
    vigil.polled_ms = vigil.now_ms;
    vigil.ask = fg_token_read(FG_ASK_FILE);
    if (!fg_settings.stall_after_ms)
        return;
    fg_bell_read(&vigil.bell);
    if (vigil.rung.stall)
        fg_token_write(FG_BEAT_FILE, fg_now_microseconds());
    /* A bell that an earlier job left ringing is none of ours. One whose ringer lives is: we are
     * the late rank that it waits for. */
    if (vigil.bell.phase == FG_RINGING && vigil.bell.stall == vigil.older_stall &&
        fg_token_read(FG_BEAT_FILE) != vigil.first_beat)
        vigil.older_stall--;
}

static void listen(void)
{
    if (vigil.now_ms - vigil.polled_ms >= poll_ms())
        poll_files();
    if (fg_settings.stall_after_ms) {
        close_rung(rung_outcome());
        ring_if_due();
    }
    /* From here on, a dump would show the job's ending and not its stall. */
    if (is_ringing() && is_rank() && vigil.bell.phase == FG_ENDING && !vigil.ending_ms)
        vigil.ending_ms = vigil.now_ms;
    if (is_ringing() && vigil.stall != vigil.bell.stall) {
        vigil.stall = vigil.bell.stall;
        vigil.heard_ms = vigil.anyone_busy_ms = vigil.now_ms;
        vigil.began_ms = vigil.now_ms - vigil.bell.waited_ms;
        vigil.is_sketched = vigil.is_answered = vigil.is_told_slow = false;
    }
}

static bool is_asked(void)
{
    return vigil.ask >= 0 && vigil.ask != vigil.answered_ask;
}

static void answer(enum fg_activity activity)
{
    if (is_asked()) {
        struct fg_dump dump = dump_of(activity);
        dump.ask = vigil.answered_ask = vigil.ask;
        fg_dump_record(&dump);
    }
    if (is_ringing() && is_rank())
        answer_bell(activity);
    else if (is_hint_due())
        fg_hint(dump_of(activity));
}

/* Time that the job spent suspended counts against nobody, and its ranks do not all wake at once.
 */
static void resume(int64_t suspended_ms)
{
    fg_standing_postpone(suspended_ms);
    fg_activity_restart();
    vigil.heard_ms += suspended_ms;
    vigil.began_ms += suspended_ms;
    vigil.rung.since_ms += suspended_ms;
    vigil.busy_ms += suspended_ms;
    vigil.anyone_busy_ms = vigil.now_ms;
}

int64_t fg_detector_tick(void)
{
    const int64_t before_ms = vigil.now_ms;
    vigil.now_ms = fg_uptime_ms();
    /* A tick itself may be long, on a slow file server. */
    if (vigil.now_ms - vigil.paused_ms > ANSWER_MS || vigil.now_ms - before_ms > 5 * ANSWER_MS)
        resume(vigil.now_ms - before_ms - TICK_MS);
    vigil.standing = fg_standing_update(vigil.now_ms);

    struct fg_held held = fg_enter();
    fg_hint_withdraw(vigil.standing);
    listen();
    const bool is_wanted =
        !vigil.ending_ms && (is_asked() || (is_ringing() && is_rank()) || is_hint_due());
    fg_unlock(held);

    const bool measures = is_wanted && !is_waiting();
    if (!measures)
        fg_activity_restart();
    const enum fg_activity activity = measures ? fg_activity_sample(vigil.now_ms) : FG_IDLE;

    held = fg_enter();
    if (is_wanted && activity != FG_STILL_MEASURING)
        answer(activity);
    else if (is_wanted && is_ringing() && is_rank() && !vigil.is_answered && !vigil.is_sketched)
        sketch();
    if (fg_settings.kills_on_stall && is_ringing() && vigil.is_answered && !vigil.ending_ms &&
        (is_waiting() || fg_horovod_warning.first_ms))
        decide_on_ending();
    /* The first rank to go makes the launcher kill the rest, so each waits until all have heard. */
    if (vigil.ending_ms && vigil.now_ms - vigil.ending_ms >= poll_ms() + 2 * TICK_MS)
        end_rank();
    fg_unlock(held);
    vigil.paused_ms = fg_uptime_ms();
    return measures ? FG_ACTIVITY_PAUSE_MS : TICK_MS;
}

void fg_detector_begin(void)
{
    vigil = (struct vigil){.now_ms = fg_uptime_ms(), .paused_ms = fg_uptime_ms()};
    fg_standing_restart(vigil.now_ms);
    fg_hints_restart();
    fg_activity_restart();
    fg_bell_read(&vigil.bell);
    vigil.older_stall = vigil.bell.stall;
    vigil.first_beat = fg_token_read(FG_BEAT_FILE);
    vigil.ask = vigil.answered_ask = fg_token_read(FG_ASK_FILE);

    struct fg_text *json = fg_watch_record_begin("watch");
    fg_json_number(json, "limit_ms", fg_settings.stall_after_ms ?: -1);
    fg_record_end(json);
    fg_records_append(json->data, json->length);
}

void fg_detector_end(int status)
{
    if (vigil.rung.waiting.mark)
        close_rung(rung_outcome());
    else
        close_rung(status || fg_horovod_warning.is_fatal ? FG_FAILED : FG_ARRIVED);
    struct fg_text *json = fg_watch_record_begin("exit");
    fg_json_number(json, "status", status & 0xff);
    fg_progress_write_left(json);
    fg_record_end(json);
    fg_records_append(json->data, json->length);
}
