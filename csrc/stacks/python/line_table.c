#include "stacks/python/line_table.h"

/* co_lnotab: pairs of (bytes to the next change, line delta). */
static int64_t from_lnotab(struct fg_byte_reader *reader, int64_t line, int64_t offset)
{
    while ((offset -= fg_next_byte(reader)) >= 0 && !reader->has_failed)
        line += (int8_t)fg_next_byte(reader);
    return line;
}

/* co_linetable in 3.10: pairs of (size of range, line delta); -128 means no line. */
static int64_t from_ranges(struct fg_byte_reader *reader, int64_t line, int64_t offset)
{
    while (offset >= 0 && !reader->has_failed) {
        offset -= fg_next_byte(reader);
        const int8_t change = (int8_t)fg_next_byte(reader);
        line += change == INT8_MIN ? 0 : change;
    }
    return line;
}

static int64_t next_signed_varint(struct fg_byte_reader *reader)
{
    uint64_t value = 0;
    int byte, shift = 0;
    do {
        byte = fg_next_byte(reader);
        value |= (uint64_t)(byte & 0x3f) << shift;
        shift += 6;
    } while ((byte & 0x40) && shift < 36);
    return value & 1 ? -(int64_t)(value >> 1) : (int64_t)(value >> 1);
}

/* co_linetable from 3.11: an entry's first byte has its top bit set, and holds kind and size. */
static int64_t from_locations(struct fg_byte_reader *reader, int64_t line, int64_t offset)
{
    enum {
        ONE_LINE_FIRST = 10,
        ONE_LINE_LAST = 12,
        NO_COLUMNS = 13,
        LONG_FORM = 14
    };

    while (offset >= 0 && !reader->has_failed) {
        const int byte = fg_next_byte(reader);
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

int fg_python_line_at(enum fg_line_format format, struct fg_byte_reader *table, int first_line,
                      int64_t offset)
{
    if (format == FG_LINES_LNOTAB)
        return (int)from_lnotab(table, first_line, offset);
    if (format == FG_LINES_RANGES)
        return (int)from_ranges(table, first_line, offset);
    return (int)from_locations(table, first_line, offset);
}
