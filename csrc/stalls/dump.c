#include "stalls/dump.h"

#include "adapters/horovod.h"
#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "output/records.h"
#include "stacks/thread_dump.h"
#include "stalls/children.h"
#include "stalls/groups.h"
#include "stalls/watchdog.h"

#define MAX_CHILDREN 128
#define MAX_BRIEF_CHILDREN 16

/* Ties a dump to its children's records, which come before it. */
static int64_t serial;

struct fg_text *fg_watch_record_begin(const char *type)
{
    struct fg_text *json = fg_record_begin(type);
    const struct fg_rank place = fg_watchdog_rank();
    fg_json_number(json, "format", FG_RECORD_FORMAT);
    fg_json_string(json, "host", fg_process.host);
    fg_json_number(json, "pid", fg_process.pid);
    fg_json_number(json, "rank", place.rank);
    fg_json_number(json, "world_size", place.world_size);
    fg_json_bool(json, "takes_part", fg_progress_takes_part());
    return json;
}

static bool write_portrait(pid_t pid, enum fg_detail detail, pid_t thread, struct fg_text *json)
{
    fg_json_open(json, "process", '{');
    const bool exists = fg_thread_dump_write(pid, detail, thread, json);
    fg_json_close(json, '}');
    return exists;
}

static void send_children(enum fg_detail detail, void (*send)(const struct fg_text *record))
{
    static pid_t children[MAX_CHILDREN];
    const size_t count =
        fg_descendants_list(0, children, detail == FG_FULL ? MAX_CHILDREN : MAX_BRIEF_CHILDREN);
    for (size_t i = 0; i < count; i++) {
        struct fg_text *json = fg_watch_record_begin("child");
        fg_json_number(json, "dump", serial);
        fg_children_write_origin(children[i], json);
        const bool exists = write_portrait(children[i], detail, 0, json);
        fg_record_end(json);
        if (exists)
            send(json);
    }
}

static void write_waiting(const struct fg_dump *dump, struct fg_text *json)
{
    const struct fg_waiting *waiting = &dump->standing->waiting;
    const pid_t thread = waiting->lane ? waiting->lane->thread : fg_pid();
    struct fg_step step = waiting->step;
    /* The stack as it is now knows better than a site, which many callers may share. */
    const struct fg_glance *glance = fg_glance_at(0, thread, false);
    const bool has_line = glance && glance->where.file[0];
    step.site = has_line ? 0 : step.site;

    fg_json_open(json, "waiting", '{');
    fg_step_write(&step, json);
    if (has_line) {
        fg_frame_write(&glance->where, "where", json);
        fg_json_string(json, "source", glance->source);
    }
    fg_json_string(json, "label", waiting->lane ? waiting->lane->label : NULL);
    fg_json_number(json, "thread", thread);
    fg_json_number(json, "waited_ms", dump->now_ms - waiting->since_ms);
    fg_json_close(json, '}');
}

static struct fg_text *begin(const struct fg_dump *dump)
{
    struct fg_text *json = fg_watch_record_begin("dump");
    fg_json_number(json, "dump", serial);
    fg_json_number(json, "stall", dump->stall);
    fg_json_number(json, "ask", dump->ask);
    fg_json_number(json, "limit_ms", fg_settings.stall_after_ms ?: -1);
    fg_json_number(json, "quiet_ms", dump->now_ms - dump->standing->quiet_since_ms);
    fg_json_string(json, "activity", dump->is_waiting ? NULL : fg_activity_name(dump->activity));
    fg_json_bool(json, "overdue", dump->is_overdue);
    if (dump->is_waiting)
        write_waiting(dump, json);
    if (fg_horovod_warning.first_ms)
        fg_json_string(json, "horovod_missing", fg_horovod_warning.text);
    const uint64_t awaited = dump->is_waiting ? dump->standing->waiting.step.group : 0;
    fg_groups_write(fg_group_short_id(awaited), dump->announced_group, json);
    fg_children_write_deaths(json);
    return json;
}

static void append(const struct fg_text *record)
{
    fg_records_append(record->data, record->length);
}

void fg_dump_record(const struct fg_dump *dump)
{
    serial++;
    /* Thousands of ranks may be waiting, and what they wait for is elsewhere. */
    const bool is_bystander = dump->is_waiting && dump->ask < 0;
    if (!is_bystander)
        send_children(FG_FULL, append);
    const struct fg_lane *lane = dump->is_waiting ? dump->standing->waiting.lane : NULL;
    struct fg_text *json = begin(dump);
    fg_progress_write_left(json);
    write_portrait(0, is_bystander ? FG_BRIEF : FG_FULL, lane ? lane->thread : 0, json);
    fg_record_end(json);
    append(json);
}

void fg_dump_briefly(const struct fg_dump *dump, void (*send)(const struct fg_text *record))
{
    const bool is_bystander = dump->is_waiting && dump->standing->waiting.step.kind != FG_SHUTDOWN;
    if (!dump->is_waiting)
        send_children(FG_BRIEF, send);
    struct fg_text *json = begin(dump);
    if (!is_bystander)
        fg_progress_write_left(json);
    if (!dump->is_waiting)
        write_portrait(0, FG_BRIEF, 0, json);
    fg_record_end(json);
    send(json);
}
