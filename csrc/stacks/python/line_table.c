#include "stacks/python/line_table.h"

struct reader {
    uintptr_t next;
    size_t left, buffered, used;
    bool stable;
    uint8_t buffer[256];
};

/* -1 at the end. */
static int next_byte(struct reader *reader)
{
    if (reader->used == reader->buffered) {
        const size_t part =
            reader->left < sizeof reader->buffer ? reader->left : sizeof reader->buffer;
        if (!part || !fg_load(reader->buffer, reader->next, part, reader->stable))
            return -1;
        reader->next += part;
        reader->left -= part;
        reader->buffered = part;
        reader->used = 0;
    }
    return reader->buffer[reader->used++];
}

/* Pairs of (bytes to the next change, change of line). */
static int64_t from_lnotab(struct reader *reader, int64_t line, int64_t offset)
{
    int distance;
    while ((distance = next_byte(reader)) >= 0 && (offset -= distance) >= 0)
        line += (int8_t)next_byte(reader);
    return line;
}

/* Pairs of (bytes in the range, change of line), where -128 marks a range with no line. */
static int64_t from_ranges(struct reader *reader, int64_t line, int64_t offset)
{
    for (int size; offset >= 0 && (size = next_byte(reader)) >= 0; offset -= size) {
        const int8_t change = (int8_t)next_byte(reader);
        line += change == INT8_MIN ? 0 : change;
    }
    return line;
}

static int64_t next_signed_varint(struct reader *reader)
{
    uint64_t value = 0;
    int byte, shift = 0;
    do {
        byte = next_byte(reader);
        value |= (uint64_t)(byte & 0x3f) << shift;
        shift += 6;
    } while (byte >= 0 && (byte & 0x40) && shift < 36);
    return value & 1 ? -(int64_t)(value >> 1) : (int64_t)(value >> 1);
}

/* Entries start at a byte with its top bit set, which holds their kind and their size. */
static int64_t from_locations(struct reader *reader, int64_t line, int64_t offset)
{
    enum {
        ONE_LINE_FIRST = 10,
        ONE_LINE_LAST = 12,
        NO_COLUMNS = 13,
        LONG_FORM = 14
    };

    for (int byte; offset >= 0 && (byte = next_byte(reader)) >= 0;) {
        if (!(byte & 0x80))
            continue;
        const int kind = (byte >> 3) & 15;
        if (kind == NO_COLUMNS || kind == LONG_FORM)
            line += next_signed_varint(reader);
        else if (kind >= ONE_LINE_FIRST && kind <= ONE_LINE_LAST)
            line += kind - ONE_LINE_FIRST;
        offset -= ((byte & 7) + 1) * 2;
    }
    return line;
}

int fg_python_line_at(const struct fg_line_table *table, int64_t offset)
{
    struct reader reader = {.next = table->bytes, .left = table->size, .stable = table->stable};
    switch (table->format) {
    case FG_LINES_LNOTAB:
        return (int)from_lnotab(&reader, table->first_line, offset);
    case FG_LINES_RANGES:
        return (int)from_ranges(&reader, table->first_line, offset);
    case FG_LINES_LOCATIONS:
        break;
    }
    return (int)from_locations(&reader, table->first_line, offset);
}
