#include "stalls/dump.h"

#include <sys/param.h>

#include "base/process.h"
#include "base/procfs.h"
#include "endings/reaping.h"
#include "stalls/calls/channels.h"
#include "stalls/calls/groups.h"
#include "stalls/calls/pace.h"
#include "stalls/calls/sites.h"
#include "stalls/children.h"
#include "stalls/watchdog.h"
#include "threads/deadlock.h"

#define MAX_CHILDREN 128
#define MAX_BRIEF_CHILDREN 16
#define CALLS 32
#define BRIEF_CALLS 4

/* Links a dump's record to the records of its children, which are written first. */
static int64_t serial;

struct fg_text *fg_watchdog_record_begin(const char *type)
{
    struct fg_text *json = fg_record_begin(type);
    const struct fg_rank place = fg_watchdog_rank();
    fg_json_number(json, "format", FG_RECORD_FORMAT);
    fg_json_string(json, "host", fg_process.host);
    fg_json_number(json, "pid", fg_process.pid);
    fg_json_number(json, "pid_namespace", fg_pid_namespace());
    fg_json_number(json, "rank", place.rank);
    fg_json_number(json, "world_size", place.world_size);
    fg_json_number(json, "launch", fg_control_files_launch());
    fg_json_bool(json, "takes_part", fg_calls_have_started());
    return json;
}

static bool write_threads(pid_t pid, enum fg_detail detail, pid_t thread, struct fg_text *json)
{
    fg_json_open(json, "process", '{');
    if (pid)
        fg_deadlock_write_cause(pid, json);
    const bool exists = fg_thread_dump_write(pid, detail, thread, json);
    fg_json_close(json, '}');
    return exists;
}

static void write_children(const struct fg_dump *dump, enum fg_detail detail, fg_record_sink *sink)
{
    static pid_t children[MAX_CHILDREN];
    const size_t room = detail == FG_FULL ? MAX_CHILDREN : MAX_BRIEF_CHILDREN;
    const size_t count = dump->reason == FG_FOR_REQUEST
                             ? fg_descendants_list(0, children, room)
                             : fg_children_list_unwatched(children, room, &(bool){false});
    for (size_t i = 0; i < count; i++) {
        struct fg_text *json = fg_watchdog_record_begin("child");
        fg_json_number(json, "dump", serial);
        fg_reaping_write_origin(children[i], json);
        if (write_threads(children[i], detail, 0, json))
            sink(json);
    }
}

pid_t fg_dump_thread(const struct fg_dump *dump)
{
    const struct fg_waits *waits = &dump->detector->waits;
    const bool is_own_wait = fg_rules_is_waiting(dump->detector) && waits->current.slot &&
                             (!waits->position || fg_thread_runs_users_code(waits->current.thread));
    return is_own_wait ? waits->current.thread : waits->caller;
}

const char *fg_doing_name(enum fg_doing doing)
{
    static const char names[][16] = {
        [FG_IDLE] = "idle",         [FG_SLEEPING] = "sleeping",
        [FG_SPINNING] = "spinning", [FG_COMPUTING] = "computing",
        [FG_CALLING] = "calling",   [FG_TRANSFERRING] = "transferring",
    };
    return names[doing];
}

/* The calls that the wait is for: its requests, and last the call itself if it has a group. */
static void write_awaited(const struct fg_call_wait *wait, struct fg_text *json)
{
    fg_json_open(json, "awaited", '[');
    const struct fg_call *calls[FG_MAX_AWAITED];
    const size_t count =
        wait->slot ? fg_call_list_awaited(wait->slot, wait->first_request, calls) : 0;
    for (size_t i = 0; i < count; i++)
        fg_call_write_row(calls[i], json);
    if (wait->call.group)
        fg_call_write_row(&wait->call, json);
    fg_json_close(json, ']');
}

static void write_wait(const struct fg_dump *dump, struct fg_text *json)
{
    const struct fg_call_wait *wait = &dump->detector->waits.current;
    fg_json_open(json, "waiting", '{');
    fg_json_string(json, "name", wait->call.name ?: "?");
    fg_json_string(json, "kind", fg_call_kind_name(wait->call.kind));
    /* Prefer the live stack: many callers can share one call site. */
    const struct fg_thread_snapshot *snapshot =
        fg_thread_snapshot_take(0, fg_dump_thread(dump), false);
    if (snapshot && snapshot->where.file[0]) {
        fg_frame_write(&snapshot->where, "where", json);
        fg_json_string(json, "source", snapshot->source);
    } else {
        fg_call_site_write(wait->call.site, json);
    }
    fg_json_string(json, "label", wait->slot ? wait->slot->label : NULL);
    fg_json_number(json, "waited_ms", fg_rules_waited_ms(dump->detector));
    fg_json_close(json, '}');
    write_awaited(wait, json);
}

static void write_calls(enum fg_detail detail, int64_t awaited, int64_t announced,
                        struct fg_text *json)
{
    fg_json_string(json, "framework", fg_framework);
    fg_groups_write(awaited, announced, json);
    fg_log_write(detail == FG_FULL ? CALLS : BRIEF_CALLS, json);
    fg_channels_write(json);
    if (detail == FG_FULL) {
        fg_log_write_firsts(json);
        fg_pace_write(json);
    }
    fg_call_sites_write(json);
}

void fg_dump_write_log(struct fg_text *json)
{
    if (fg_calls_have_started())
        write_calls(FG_FULL, -1, -1, json);
}

static void write_occasion(const struct fg_dump *dump, struct fg_text *json)
{
    const struct fg_detector *detector = dump->detector;
    fg_json_number(json, "dump", serial);
    fg_json_number(json, "stall", dump->reason == FG_FOR_STALL ? detector->stall.number : -1);
    fg_json_number(json, "ask", dump->reason == FG_FOR_REQUEST ? detector->request : -1);
    fg_json_string(json, "reason",
                   dump->reason == FG_FOR_IDLENESS ? "idle"
                   : dump->reason == FG_FOR_STOP   ? "stop"
                                                   : NULL);
    fg_json_number(json, "limit_ms", detector->limit_ms ?: -1);
    fg_json_number(json, "quiet_ms", detector->now_ms - detector->waits.quiet_since_ms);
}

void fg_dump_write(const struct fg_dump *dump, enum fg_detail detail, fg_record_sink *sink)
{
    const struct fg_detector *detector = dump->detector;
    const bool is_waiting = fg_rules_is_waiting(detector);
    /* Keep a waiting rank's dump short: there may be thousands, and the cause is elsewhere. */
    const bool is_short = is_waiting && dump->reason != FG_FOR_REQUEST;
    /* A healthy job that is told to stop should not be kept. */
    const bool is_passing =
        dump->reason == FG_FOR_STOP &&
        detector->now_ms - detector->waits.quiet_since_ms < FG_SHORTEST_STALL_AT_STOP_MS / 2;
    serial += detail == FG_FULL;
    if (!is_short && !is_passing)
        write_children(dump, detail, sink);

    struct fg_text *json = fg_watchdog_record_begin("dump");
    write_occasion(dump, json);
    const bool is_measured = !is_waiting && detector->limit_ms;
    fg_json_string(json, "activity", is_measured ? fg_doing_name(dump->response.doing) : NULL);
    fg_json_bool(json, "overdue", dump->response.is_overdue);
    if (is_waiting)
        write_wait(dump, json);
    if (detector->warning->first_ms)
        fg_json_string(json, "horovod_missing", detector->warning->missing);
    /* The recorder must not be read while the job is writing to it. */
    if (fg_write_recorded_calls && dump->reason != FG_FOR_REQUEST && !is_passing &&
        (is_waiting || dump->response.doing != FG_CALLING))
        fg_write_recorded_calls(detail == FG_FULL ? CALLS : BRIEF_CALLS, json);
    const uint64_t awaited = is_waiting ? detector->waits.current.call.group : 0;
    write_calls(detail, fg_group_short_id(awaited), detector->announcement.group, json);
    fg_reaping_write_deaths(json);
    fg_json_number(json, "thread", fg_dump_thread(dump));
    const struct fg_known_caller known_before = fg_known_caller;
    const struct fg_call_slot *slot = detector->waits.current.slot;
    if (is_short && slot && slot->sequence & 1 && slot->caller.address)
        fg_known_caller =
            (struct fg_known_caller){slot->thread, slot->caller.address, slot->caller.frame};
    if (!is_passing && (detail == FG_FULL || !is_short))
        write_threads(0, is_short ? FG_BRIEF : detail, fg_dump_thread(dump), json);
    fg_known_caller = known_before;
    sink(json);
}
