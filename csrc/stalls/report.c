#include "stalls/report.h"

#include "base/procfs.h"
#include "base/settings.h"
#include "output/message.h"
#include "output/on_finding.h"
#include "output/records.h"
#include "stacks/python/source_line.h"
#include "stalls/children.h"
#include "stalls/watchdog.h"

#define MAX_PRINTED_CHILDREN 4
/* Record bytes per data line. Launchers do not split a line this short. */
#define PIECE_SIZE 600

#define SECONDS(milliseconds) (((milliseconds) + 500) / 1000)

/* Base64 survives any format that a log may be wrapped in. */
static void add_base64(struct fg_text *text, const unsigned char *bytes, size_t count)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (size_t at = 0; at < count; at += 3) {
        const size_t left = count - at;
        const unsigned word =
            bytes[at] << 16 | (left > 1 ? bytes[at + 1] << 8 : 0) | (left > 2 ? bytes[at + 2] : 0);
        for (size_t i = 0; i < 4; i++)
            fg_text_add_bytes(text, i <= left ? &digits[word >> (18 - 6 * i) & 63] : "=", 1);
    }
}

/* The same CRC as zlib's, which the reader uses. */
static uint32_t crc32_of(const struct fg_text *record)
{
    uint32_t crc = UINT32_MAX;
    for (size_t at = 0; at < record->length; at++) {
        crc ^= (unsigned char)record->data[at];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

static void print_data_lines(const struct fg_text *record)
{
    /* The CRC alone would collide among the records of a large job. */
    const uint64_t name = fg_hash_string(FG_HASH_START, record->data) << 32 | crc32_of(record);
    const size_t pieces = (record->length + PIECE_SIZE - 1) / PIECE_SIZE;
    for (size_t piece = 0; piece < pieces; piece++) {
        const size_t start = piece * PIECE_SIZE, left = record->length - start;
        struct fg_text text = fg_message_begin("data");
        fg_text_format(&text, "%016lx:%lu/%lu:", name, piece + 1, pieces);
        add_base64(&text, (const unsigned char *)record->data + start,
                   left < PIECE_SIZE ? left : PIECE_SIZE);
        fg_text_add(&text, ";");
        fg_message_send(&text);
    }
}

static bool end_and_print(struct fg_text *record)
{
    fg_record_end(record);
    print_data_lines(record);
    return true;
}

static void add_place(struct fg_text *text, const struct fg_thread_snapshot *snapshot)
{
    fg_text_printable(text, snapshot->place);
    fg_text_add(text, snapshot->source[0] ? "    " : "");
    fg_text_printable(text, snapshot->source);
}

/* `forkguard explain` reads the tag and the word after it, so the rest can be reworded. */
static void add_tag(struct fg_text *text, const char *word)
{
    fg_message_add_identity(text, "stall");
    fg_text_format(text, ", %s", word);
}

static void add_headline(struct fg_text *text, const struct fg_dump *dump)
{
    const struct fg_detector *detector = dump->detector;
    if (fg_rules_is_waiting(detector)) {
        fg_text_format(text, "has waited %ld s for other ranks in ",
                       SECONDS(fg_rules_waited_ms(detector)));
        fg_text_printable(text, detector->waits.current.call.name);
        add_tag(text, "waiting");
        return;
    }
    const int64_t quiet_ms = detector->now_ms - detector->waits.quiet_since_ms;
    if (dump->reason != FG_FOR_STALL)
        fg_text_format(text, "no collective call for %ld s", SECONDS(quiet_ms));
    else if (detector->warning->first_ms)
        fg_text_format(text, "%s reports missing ranks", detector->warning->library);
    else
        fg_text_format(text, "rank %d is waiting for other ranks", detector->announcement.rank);
    fg_text_format(text, "; this rank is %s", fg_doing_name(dump->response.doing));
    if (dump->reason == FG_FOR_STALL)
        add_tag(text, "missing");
}

static void add_children(struct fg_text *text)
{
    pid_t children[64];
    uint64_t printed[MAX_PRINTED_CHILDREN];
    size_t printed_count = 0;
    const size_t count = fg_children_list_unwatched(children, FG_COUNT(children), &(bool){false});
    for (size_t i = 0; i < count && printed_count < MAX_PRINTED_CHILDREN; i++) {
        const struct fg_thread_snapshot *snapshot =
            fg_thread_snapshot_take(children[i], children[i], false);
        if (!snapshot || !snapshot->where.file[0])
            continue;
        const uint64_t place = fg_hash_string(FG_HASH_START, snapshot->place);
        bool is_printed = false;
        for (size_t k = 0; k < printed_count; k++)
            is_printed |= printed[k] == place;
        if (is_printed)
            continue;
        printed[printed_count++] = place;
        fg_message_next_line(text, "child");
        fg_text_format(text, "%d at ", children[i]);
        add_place(text, snapshot);
    }
}

void fg_report_print(const struct fg_dump *dump)
{
    struct fg_text text = fg_message_begin(NULL);
    add_headline(&text, dump);
    const pid_t thread = fg_dump_thread(dump);
    const struct fg_thread_snapshot *snapshot = fg_thread_snapshot_take(0, thread, false);
    if (snapshot && !snapshot->where.file[0])
        snapshot = fg_thread_snapshot_take(0, thread, true);
    if (snapshot) {
        fg_message_next_line(&text, "at");
        add_place(&text, snapshot);
    }
    if (!fg_rules_is_waiting(dump->detector))
        add_children(&text);
    if (dump->reason == FG_FOR_STALL &&
        dump->detector->announcement.rank == fg_watchdog_rank().rank) {
        if (fg_registry_is_complete()) {
            fg_message_add_records_line(&text);
        } else {
            fg_message_next_line(&text, "next");
            fg_text_add(&text, "forkguard explain LOG    merges these messages into one report");
        }
    }
    fg_message_send(&text);
    fg_dump_write(dump, FG_BRIEF, end_and_print);
    if (dump->reason == FG_FOR_STALL && dump->detector->own.number)
        fg_message_request_hook(FG_STALL_REQUEST | (uint64_t)dump->detector->own.number);
}

bool fg_report_must_print(const struct fg_detector *detector)
{
    return !detector->announcement.is_merged || fg_records_failure();
}

void fg_report_dump(const struct fg_dump *dump)
{
    fg_dump_write(dump, FG_FULL, fg_record_commit);
}

void fg_report_event(const struct fg_detector *detector, int64_t stall, enum fg_outcome outcome,
                     int64_t waited_ms)
{
    static const struct {
        char name[8], headline[48];
    } events[] = {
        [FG_STILL_WAITING] = {"began", ""},
        [FG_CLEARED] = {"cleared", "the stall has cleared; the job continues"},
        [FG_FAILED] = {"failed", ""},
        [FG_KILLED] = {"ended", "ending the job because of --kill-on-stall"},
    };
    struct fg_text *json = fg_watchdog_record_begin("stall");
    fg_json_number(json, "stall", stall);
    fg_json_string(json, "event", events[outcome].name);
    fg_json_number(json, "waited_ms", waited_ms);
    fg_record_commit(json);
    const bool must_print = fg_report_must_print(detector);
    if (events[outcome].headline[0] && (must_print || !fg_has_supervisor())) {
        struct fg_text text = fg_message_begin(NULL);
        fg_text_add(&text, events[outcome].headline);
        add_tag(&text, events[outcome].name);
        fg_message_send(&text);
    }
    if (must_print)
        print_data_lines(json);
}

void fg_report_resumed(void)
{
    fg_message_line("this rank is making collective calls again");
    end_and_print(fg_watchdog_record_begin("resumed"));
}

void fg_report_progress(void)
{
    fg_record_commit(fg_watchdog_record_begin("progress"));
}

void fg_report_calls(void)
{
    if (!fg_calls_have_started())
        return;
    struct fg_text *json = fg_watchdog_record_begin("calls");
    fg_dump_write_log(json);
    fg_record_commit(json);
}

void fg_report_start(void)
{
    struct fg_text *json = fg_watchdog_record_begin("watch");
    fg_json_number(json, "limit_ms", fg_settings.stall_after_ms ?: -1);
    fg_record_commit(json);
}

void fg_report_exit(int status)
{
    struct fg_text *json = fg_watchdog_record_begin("exit");
    fg_json_number(json, "status", status & 0xff);
    fg_dump_write_log(json);
    fg_record_commit(json);
}
