#include "stalls/stall_message.h"

#include "adapters/horovod.h"
#include "base/procfs.h"
#include "output/message.h"
#include "stacks/thread_dump.h"
#include "stalls/watchdog.h"

#define MAX_TOLD_CHILDREN 4
/* Bytes of a record on one line. Launchers pass on a line this short in one piece. */
#define PIECE_SIZE 600

static void add_seconds(struct fg_text *text, int64_t milliseconds)
{
    fg_text_number(text, (milliseconds + 500) / 1000);
    fg_text_add(text, " s");
}

/* Base64 comes through every wrapper that a log may be put in. */
static void add_encoded(struct fg_text *text, const unsigned char *bytes, size_t count)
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

/* zlib's, so that a reader can check it quickly. */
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

static void send_record(const struct fg_text *record)
{
    /* The checksum alone would give two of a large job's records one name. */
    const uint64_t name = fg_hash_string(FG_HASH_START, record->data) << 32 | crc32_of(record);
    const size_t pieces = (record->length + PIECE_SIZE - 1) / PIECE_SIZE;
    for (size_t piece = 0; piece < pieces; piece++) {
        const size_t start = piece * PIECE_SIZE, left = record->length - start;
        struct fg_text text = fg_message_begin();
        fg_message_next_line(&text, "data");
        fg_text_hex(&text, name, 16);
        fg_text_add(&text, ":");
        fg_text_number(&text, (int64_t)piece + 1);
        fg_text_add(&text, "/");
        fg_text_number(&text, (int64_t)pieces);
        fg_text_add(&text, ":");
        add_encoded(&text, (const unsigned char *)record->data + start,
                    left < PIECE_SIZE ? left : PIECE_SIZE);
        fg_text_add(&text, ";");
        fg_message_send(&text);
    }
}

static void add_place(struct fg_text *text, const struct fg_glance *glance)
{
    fg_text_printable(text, glance->place);
    fg_text_add(text, glance->source[0] ? "    " : "");
    fg_text_printable(text, glance->source);
}

static void add_headline(struct fg_text *text, const struct fg_dump *dump,
                         const struct fg_bell *bell)
{
    const struct fg_waiting *waiting = &dump->standing->waiting;
    if (dump->is_waiting) {
        fg_text_add(text, "has waited ");
        add_seconds(text, dump->now_ms - waiting->since_ms);
        fg_text_add(text, " for other ranks in ");
        fg_text_printable(text, waiting->step.name);
    } else {
        if (bell && fg_horovod_warning.first_ms) {
            fg_text_add(text, "Horovod misses some ranks");
        } else if (bell) {
            fg_text_add(text, "rank ");
            fg_text_number(text, bell->rank);
            fg_text_add(text, " waits for others");
        } else {
            fg_text_add(text, "in case a rank on another host waits for this one");
        }
        fg_text_add(text, ": this rank is ");
        fg_text_add(text, fg_activity_name(dump->activity));
    }
    if (bell)
        fg_message_add_identity(text, "stall");
}

static void add_children(struct fg_text *text)
{
    pid_t children[64];
    uint64_t told[MAX_TOLD_CHILDREN];
    size_t told_count = 0;
    const size_t count = fg_descendants_list(0, children, FG_COUNT(children));
    for (size_t i = 0; i < count && told_count < MAX_TOLD_CHILDREN; i++) {
        const struct fg_glance *glance = fg_glance_at(children[i], children[i], false);
        if (!glance || !glance->where.file[0])
            continue;
        const uint64_t place = fg_hash_string(FG_HASH_START, glance->place);
        bool is_told = false;
        for (size_t k = 0; k < told_count; k++)
            is_told |= told[k] == place;
        if (is_told)
            continue;
        told[told_count++] = place;
        fg_message_next_line(text, "child");
        fg_text_number(text, children[i]);
        fg_text_add(text, " at ");
        add_place(text, glance);
    }
}

void fg_stall_message_dump(const struct fg_dump *dump, const struct fg_bell *bell)
{
    struct fg_text text = fg_message_begin();
    fg_message_next_line(&text, NULL);
    add_headline(&text, dump, bell);
    const struct fg_lane *lane = dump->is_waiting ? dump->standing->waiting.lane : NULL;
    const pid_t thread = lane ? lane->thread : fg_pid();
    const struct fg_glance *glance = fg_glance_at(0, thread, false);
    if (glance && !glance->where.file[0])
        glance = fg_glance_at(0, thread, true);
    if (glance) {
        fg_message_next_line(&text, "at");
        add_place(&text, glance);
    }
    if (!dump->is_waiting)
        add_children(&text);
    if (bell && bell->rank == fg_watchdog_rank().rank) {
        if (fg_roll_is_complete(fg_watchdog_rank().world_size)) {
            fg_message_add_records_line(&text);
        } else {
            fg_message_next_line(&text, "next");
            fg_text_add(&text, "forkguard explain LOG    merges what the ranks say here");
        }
    }
    fg_message_send(&text);
    fg_dump_briefly(dump, send_record);
}

void fg_stall_message_event(const char *news, const struct fg_text *record)
{
    if (news)
        fg_message_line(news);
    send_record(record);
}
