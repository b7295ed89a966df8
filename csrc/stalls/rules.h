/* The stall detector's decisions. They depend only on struct fg_detector, which includes the time:
 * nothing here reads a clock or a file. detector.c fills in the inputs and acts on the results. */
#pragma once

#include "stalls/activity.h"
#include "stalls/control_files.h"
#include "stalls/wait_timer.h"

#define FG_TICK_MS 200

struct fg_detector {
    /* Inputs. */
    int64_t now_ms;
    int64_t limit_ms; /* 0 under --watch alone */
    int world_size;
    bool is_rank;
    struct fg_waits waits;
    struct fg_library_warning *warning;
    struct fg_announcement announcement;

    int64_t last_poll_ms, last_tick_end_ms;
    int64_t request, answered_request;       /* stamps of FG_REQUEST_FILE */
    int64_t stale_stall, heartbeat_at_start; /* as the files had them when this process began */
    int64_t killed_at_ms;                    /* when this rank read FG_KILLING, or 0 */

    /* The latest stall that any rank announced. */
    struct {
        int64_t number, read_at_ms, began_ms;
        bool has_partial_dump, has_dump, dumped_as_waiting, dumped_as_slow;
        int64_t last_slow_ms;             /* when this rank last counted as slow, not stuck */
        int64_t busy_stamp, last_busy_ms; /* of FG_BUSY_FILE, and when it last changed */
    } stall;

    /* The stall that this rank announced. Its number is 0 once it is over. */
    struct {
        int64_t number, since_ms;
        struct fg_call_wait wait; /* empty if a library's warning was the reason */
    } own;

    struct {
        int64_t quiet_since_ms, asleep_since_ms; /* of the periods that were last looked at */
        int64_t next_ms, longest_quiet_ms;
        int busy_count;
        bool is_current; /* The rank has made no call since its last unprompted dump. */
    } unprompted;        /* the dumps that a rank takes by itself, when it has long made no call */
};

/* What a rank does about its own activity. */
struct fg_response {
    enum fg_activity activity;
    bool is_overdue; /* It has been busy for too long to count as slow. */
    bool delays_kill, needs_dump;
};

/* How long a missing rank with this activity counts as slow rather than stuck. */
int64_t fg_grace_period_ms(enum fg_activity activity, int64_t limit_ms);

/* Sets the time. Returns how long the process was suspended since the last tick, or 0. */
int64_t fg_rules_advance(struct fg_detector *detector, int64_t now_ms);
bool fg_rules_is_poll_due(const struct fg_detector *detector);

/* How long this rank has been in its current call, or 0. */
int64_t fg_rules_waited_ms(const struct fg_detector *detector);
/* The least that the stall has lasted, going by a library's warnings. 0 once they have stopped. */
int64_t fg_rules_warned_ms(const struct fg_detector *detector);
bool fg_rules_is_waiting(const struct fg_detector *detector);
/* The thread that waits in a tracked call, or 0. */
pid_t fg_rules_waiting_thread(const struct fg_detector *detector);
bool fg_rules_is_stalled(const struct fg_detector *detector);

/* Whether this rank has a stall to announce, and whether the current announcement covers it. */
bool fg_rules_is_limit_reached(const struct fg_detector *detector);
bool fg_rules_is_announced(const struct fg_detector *detector);
/* Starts to time a new stall, or the kill, if the announcement shows one. */
void fg_rules_follow_announcement(struct fg_detector *detector);
struct fg_response fg_rules_respond_to_stall(struct fg_detector *detector,
                                             enum fg_activity measured);

/* Without a shared directory no announcement reaches a rank. So a rank that has made no call for
 * the limit dumps its stacks unprompted, in case another rank is waiting for it. */
bool fg_rules_is_unprompted_dump_due(struct fg_detector *detector);
struct fg_response fg_rules_respond_unprompted(struct fg_detector *detector,
                                               enum fg_activity measured);
/* True once, when the rank has made a call since its last unprompted dump. */
bool fg_rules_has_resumed(struct fg_detector *detector);

/* For --kill-on-stall, in a rank that waits. */
bool fg_rules_should_kill(struct fg_detector *detector, int64_t busy_stamp, bool are_files_deleted);
bool fg_rules_should_exit(const struct fg_detector *detector);
