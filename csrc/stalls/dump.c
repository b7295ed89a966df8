#include "stalls/dump.h"

#include "base/process.h"
#include "base/procfs.h"
#include "stalls/children.h"
#include "stalls/groups.h"
#include "stalls/watchdog.h"
#include "threads/deadlock.h"

#define MAX_CHILDREN 128
#define MAX_BRIEF_CHILDREN 16

/* Links a dump's record to the records of its children, which are written first. */
static int64_t serial;

struct fg_text *fg_watchdog_record_begin(const char *type)
{
    struct fg_text *json = fg_record_begin(type);
    const struct fg_rank place = fg_watchdog_rank();
    fg_json_number(json, "format", FG_RECORD_FORMAT);
    fg_json_string(json, "host", fg_process.host);
    fg_json_number(json, "pid", fg_process.pid);
    fg_json_number(json, "rank", place.rank);
    fg_json_number(json, "world_size", place.world_size);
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

static void write_children(enum fg_detail detail, fg_record_sink *sink)
{
    static pid_t children[MAX_CHILDREN];
    const size_t count =
        fg_descendants_list(0, children, detail == FG_FULL ? MAX_CHILDREN : MAX_BRIEF_CHILDREN);
    for (size_t i = 0; i < count; i++) {
        struct fg_text *json = fg_watchdog_record_begin("child");
        fg_json_number(json, "dump", serial);
        fg_children_write_origin(children[i], json);
        if (write_threads(children[i], detail, 0, json))
            sink(json);
    }
}

static void write_wait(const struct fg_detector *detector, struct fg_text *json)
{
    const struct fg_call_wait *wait = &detector->waits.current;
    const pid_t thread = fg_rules_waiting_thread(detector) ?: fg_pid();
    struct fg_call call = wait->call;
    /* Prefer the live stack: many callers can share one call site. */
    const struct fg_thread_snapshot *snapshot = fg_thread_snapshot_take(0, thread, false);
    const bool has_line = snapshot && snapshot->where.file[0];
    call.site = has_line ? 0 : call.site;

    fg_json_open(json, "waiting", '{');
    fg_call_write(&call, json);
    if (has_line) {
        fg_frame_write(&snapshot->where, "where", json);
        fg_json_string(json, "source", snapshot->source);
    }
    fg_json_string(json, "label", wait->slot ? wait->slot->label : NULL);
    fg_json_number(json, "thread", thread);
    fg_json_number(json, "waited_ms", fg_rules_waited_ms(detector));
    fg_json_close(json, '}');
}

void fg_dump_write(const struct fg_dump *dump, enum fg_detail detail, fg_record_sink *sink)
{
    const struct fg_detector *detector = dump->detector;
    const bool is_waiting = fg_rules_is_waiting(detector);
    /* Keep a waiting rank's dump short: there may be thousands, and the cause is elsewhere. */
    const bool is_short = is_waiting && dump->reason != FG_FOR_REQUEST;
    serial += detail == FG_FULL;
    if (!is_short)
        write_children(detail, sink);

    struct fg_text *json = fg_watchdog_record_begin("dump");
    fg_json_number(json, "dump", serial);
    fg_json_number(json, "stall", dump->reason == FG_FOR_STALL ? detector->stall.number : -1);
    fg_json_number(json, "ask", dump->reason == FG_FOR_REQUEST ? detector->request : -1);
    fg_json_number(json, "limit_ms", detector->limit_ms ?: -1);
    fg_json_number(json, "quiet_ms", detector->now_ms - detector->waits.quiet_since_ms);
    fg_json_string(json, "activity", is_waiting ? NULL : fg_activity_name(dump->activity));
    fg_json_bool(json, "overdue", dump->is_overdue);
    if (is_waiting)
        write_wait(detector, json);
    if (detector->warning->first_ms)
        fg_json_string(json, "horovod_missing", detector->warning->missing);
    const uint64_t awaited = is_waiting ? detector->waits.current.call.group : 0;
    fg_groups_write(fg_group_short_id(awaited), detector->announcement.group, json);
    fg_children_write_deaths(json);
    const bool has_stacks = detail == FG_FULL || !is_short;
    if (has_stacks || detector->waits.current.call.kind == FG_SHUTDOWN)
        fg_calls_write_finished(json);
    if (has_stacks)
        write_threads(0, is_short ? FG_BRIEF : detail, fg_rules_waiting_thread(detector), json);
    sink(json);
}
