/* The stall detector's decisions. They depend only on struct fg_detector, which includes the time:
 * nothing here reads a clock or a file. detector.c fills in the inputs and acts on the results. */
#pragma once

#include "stalls/activity.h"
#include "stalls/control_files.h"
#include "stalls/kill_rule.h"
#include "stalls/wait_timer.h"

#define FG_TICK_MS 200
/* The time that a rank needs to learn of a stall and to vote, apart from its poll interval. */
#define FG_RESPONSE_MS 1500
/* A job that is told to stop has a stall if a rank has waited this long. */
#define FG_SHORTEST_STALL_AT_STOP_MS 2000

/* What a rank that is not waiting has been doing. Ordered from the least progress to the most. */
enum fg_doing {
    FG_IDLE,
    FG_SLEEPING,
    FG_SPINNING,
    FG_COMPUTING,
    FG_CALLING,
    FG_TRANSFERRING
};

struct fg_detector {
    /* Inputs. */
    int64_t now_ms;
    int64_t limit_ms; /* 0 under --watch alone */
    int world_size;
    bool is_rank;
    bool has_deadlocked_child;
    int64_t expected_ms; /* when any rank was last seen in expect_wait() */
    struct fg_waits waits;
    struct fg_activity activity;
    struct fg_library_warning *warning;
    struct fg_announcement announcement;

    int64_t last_poll_ms, last_tick_end_ms, baseline_ms, log_due_ms, started_ms;
    int64_t request, answered_request;       /* stamps */
    int64_t stale_stall, heartbeat_at_start; /* as the files had them when this process began */
    int64_t killed_at_ms;                    /* when this rank read that it is to exit, or 0 */
    struct {
        int64_t stamp, written_ms;
        bool is_followed;
    } expected;

    /* The latest stall that any rank announced. */
    struct {
        int64_t number, read_at_ms, began_ms, voted_ms, reported_ms;
        bool has_dump, dumped_as_waiting, dumped_as_slow, has_printed;
        struct fg_answer_to_stall answer;
        struct fg_tally tally;
    } stall;

    /* The stall that this rank announced. Its number is 0 once it is over. */
    struct {
        int64_t number, since_ms;
        struct fg_call_wait wait; /* empty if a library's warning or a child was the reason */
    } own;

    struct {
        int64_t quiet_since_ms, asleep_since_ms; /* of the periods that were last looked at */
        int64_t next_ms, longest_quiet_ms;
        int busy_count;
        bool is_current; /* The rank has made no call since its last unprompted dump. */
    } unprompted;        /* the dumps that a rank takes by itself, when it has long made no call */

    struct {
        int64_t since_ms; /* of the period that has been dumped, or 0 */
        int64_t stamp, report_due_ms;
        int count;
    } idle;
};

/* What a rank does about its own activity. */
struct fg_response {
    enum fg_doing doing;
    bool is_overdue; /* It has been busy for too long to count as slow. */
    bool needs_dump;
};

/* How often a process that makes no calls measures itself. */
int64_t fg_sample_interval_ms(int64_t limit_ms);

/* Sets the time. Returns how long the process was suspended since the last tick, or 0. */
int64_t fg_rules_advance(struct fg_detector *detector, int64_t now_ms);
int64_t fg_rules_poll_interval_ms(const struct fg_detector *detector);
/* A process that makes progress reads the files only when its host has seen them change. */
bool fg_rules_must_poll(const struct fg_detector *detector);
bool fg_rules_is_sample_due(const struct fg_detector *detector);

/* How long this rank has been in its current call, or 0. */
int64_t fg_rules_waited_ms(const struct fg_detector *detector);
/* The least that the stall has lasted, going by a library's warnings. 0 once they have stopped. */
int64_t fg_rules_warned_ms(const struct fg_detector *detector);
/* How long this process has waited for another rank or for a deadlocked child, or 0. */
int64_t fg_rules_stalled_ms(const struct fg_detector *detector);
bool fg_rules_is_waiting(const struct fg_detector *detector);
bool fg_rules_is_stalled(const struct fg_detector *detector);
/* What the process has been doing within this long. */
enum fg_doing fg_rules_doing(const struct fg_detector *detector, int64_t window_ms);
enum fg_vote fg_rules_vote(const struct fg_detector *detector);

/* Whether this rank has a stall to announce, and whether the current announcement covers it. */
bool fg_rules_is_limit_reached(const struct fg_detector *detector);
bool fg_rules_is_announced(const struct fg_detector *detector);
/* Starts to time a new stall, or the kill, if the announcement shows one. */
void fg_rules_follow_announcement(struct fg_detector *detector);
struct fg_response fg_rules_respond_to_stall(struct fg_detector *detector);

/* Without a shared directory no announcement reaches a rank. So a rank that has made no call for
 * the limit dumps its stacks unprompted, in case another rank is waiting for it. */
bool fg_rules_is_unprompted_dump_due(struct fg_detector *detector);
struct fg_response fg_rules_respond_unprompted(struct fg_detector *detector);
/* True once, when the rank has made a call since its last unprompted dump. */
bool fg_rules_has_resumed(struct fg_detector *detector);

/* Each is true once: when the process has made no progress for the limit, and when it does again.
 */
bool fg_rules_has_become_idle(struct fg_detector *detector);
bool fg_rules_has_left_idle(struct fg_detector *detector);

bool fg_rules_should_exit(const struct fg_detector *detector);
