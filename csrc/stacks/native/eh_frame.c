#include "stacks/native/eh_frame.h"

#include <string.h>

#include "loader/objects.h"

#define MOST_REMEMBERED_STATES 4
#define LARGEST_ENTRY (1u << 20)
#define RELATIVE_32_BITS 0x1b

struct unwind_index {
    uint8_t version, frames_encoding, count_encoding, table_encoding;
    int32_t frames;
    uint32_t count;
};

/* What every linker writes: a sorted table of 32-bit offsets. */
static bool has_usual_encoding(const struct unwind_index *index)
{
    return index->version == 1 && index->frames_encoding == RELATIVE_32_BITS &&
           index->count_encoding == 0x03 && index->table_encoding == 0x3b && index->count > 0;
}

uintptr_t fg_frame_description_near(uintptr_t address, bool stable, uintptr_t *function)
{
    struct fg_extent extent;
    struct unwind_index index;
    if (!fg_object_at(address, &extent) || !extent.unwind_index ||
        !fg_load(&index, extent.unwind_index, sizeof index, stable) || !has_usual_encoding(&index))
        return 0;

    struct {
        int32_t function, description;
    } entry;
    uintptr_t found = 0;
    for (size_t low = 0, high = index.count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (!fg_load(&entry, extent.unwind_index + sizeof index + middle * sizeof entry,
                     sizeof entry, stable))
            return 0;
        if (extent.unwind_index + entry.function <= address) {
            *function = extent.unwind_index + entry.function;
            found = extent.unwind_index + entry.description;
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return found;
}

struct reader {
    uintptr_t at, end, buffered_from;
    size_t buffered;
    bool has_failed;
    uint8_t buffer[256];
};

static uint8_t next_byte(struct reader *reader)
{
    if (reader->at - reader->buffered_from >= reader->buffered) {
        const size_t left = reader->at < reader->end ? reader->end - reader->at : 0;
        reader->buffered_from = reader->at;
        reader->buffered = left < sizeof reader->buffer ? left : sizeof reader->buffer;
        reader->has_failed |= !left || !fg_peek(reader->buffer, reader->at, reader->buffered);
    }
    return reader->has_failed ? 0 : reader->buffer[reader->at++ - reader->buffered_from];
}

static uint64_t next_fixed(struct reader *reader, unsigned size)
{
    uint64_t value = 0;
    for (unsigned i = 0; i < size; i++)
        value |= (uint64_t)next_byte(reader) << 8 * i;
    return value;
}

static uint64_t next_varint(struct reader *reader, bool is_signed)
{
    uint64_t value = 0;
    unsigned shift = 0;
    uint8_t byte;
    do {
        byte = next_byte(reader);
        value |= (uint64_t)(byte & 0x7f) << shift;
        shift += 7;
    } while (byte & 0x80 && shift < 64);
    return is_signed && byte & 0x40 && shift < 64 ? value | ~UINT64_C(0) << shift : value;
}

static struct reader entry_at(uintptr_t address)
{
    uint32_t size = 0;
    const bool is_read = fg_peek(&size, address, sizeof size) && size <= LARGEST_ENTRY;
    return (struct reader){.at = address + 4, .end = address + 4 + size, .has_failed = !is_read};
}

/* What a CIE says of its FDEs. */
struct common_part {
    uint64_t code_unit, data_unit;
    bool has_extras, is_signal_frame;
};

static bool read_common_part(struct reader *reader, struct common_part *common)
{
    if (next_fixed(reader, 4) != 0)
        return false;
    next_byte(reader); /* the version */
    char letters[8];
    for (size_t i = 0; (letters[i] = (char)next_byte(reader)); i++) {
        if (i + 1 == sizeof letters)
            return false;
    }
    common->has_extras = letters[0] == 'z';
    common->is_signal_frame = strchr(letters, 'S') != NULL;
    common->code_unit = next_varint(reader, false);
    common->data_unit = next_varint(reader, true);
    if (next_varint(reader, false) != FG_RETURN_ADDRESS)
        return false;
    const uint64_t extras = common->has_extras ? next_varint(reader, false) : 0;
    reader->at += extras;
    return !reader->has_failed;
}

static struct fg_rule rule(enum fg_rule_kind kind, uint64_t base, uint64_t offset)
{
    if (base >= FG_REGISTER_COUNT && base != FG_FRAME_TOP)
        kind = FG_RULE_UNREADABLE;
    return (struct fg_rule){(uint8_t)kind, (uint8_t)base, (int32_t)offset};
}

/* Signal frames and realigned stacks need only "register + offset", perhaps dereferenced. */
static struct fg_rule next_expression(struct reader *reader, bool gives_address)
{
    enum {
        DEREFERENCE = 0x06,
        FIRST_BASE_REGISTER = 0x70
    };
    const uint64_t size = next_varint(reader, false), end = reader->at + size;
    const uint64_t base = (uint64_t)next_byte(reader) - FIRST_BASE_REGISTER;
    const uint64_t offset = next_varint(reader, true);
    enum fg_rule_kind kind = FG_RULE_UNREADABLE;
    if (reader->at == end)
        kind = gives_address ? FG_RULE_SAVED : FG_RULE_VALUE;
    else if (!gives_address && reader->at + 1 == end && next_byte(reader) == DEREFERENCE)
        kind = FG_RULE_SAVED;
    reader->has_failed |= end < reader->at;
    reader->at = end;
    return rule(kind, base, offset);
}

/* DWARF's DW_CFA_* codes. The last three carry an operand in their low six bits. */
enum operation {
    NOP = 0x00,
    ADVANCE_1 = 0x02,
    ADVANCE_2,
    ADVANCE_4,
    OFFSET_EXTENDED,
    RESTORE_EXTENDED,
    UNDEFINED,
    SAME_VALUE,
    REGISTER,
    REMEMBER_STATE,
    RESTORE_STATE,
    TOP,
    TOP_REGISTER,
    TOP_OFFSET,
    TOP_EXPRESSION,
    EXPRESSION,
    OFFSET_SIGNED,
    TOP_SIGNED,
    TOP_OFFSET_SIGNED,
    VALUE_OFFSET,
    VALUE_OFFSET_SIGNED,
    VALUE_EXPRESSION,
    TOGGLE_SIGNED_RETURN = 0x2d,
    ARGUMENTS_SIZE,
    ADVANCE = 0x40,
    OFFSET = 0x80,
    RESTORE = 0xc0,
};

struct machine {
    struct common_part common;
    uintptr_t location;
    struct fg_frame_rules now, initial, remembered[MOST_REMEMBERED_STATES];
    size_t remembered_count;
};

static void define_register(struct machine *machine, struct reader *reader,
                            enum operation operation, uint64_t number)
{
    struct fg_rule result = {FG_RULE_UNCHANGED, 0, 0};
    switch (operation) {
    case OFFSET:
    case OFFSET_EXTENDED:
    case OFFSET_SIGNED:
        result = rule(FG_RULE_SAVED, FG_FRAME_TOP,
                      next_varint(reader, operation == OFFSET_SIGNED) * machine->common.data_unit);
        break;
    case VALUE_OFFSET:
    case VALUE_OFFSET_SIGNED:
        result = rule(FG_RULE_VALUE, FG_FRAME_TOP,
                      next_varint(reader, operation != VALUE_OFFSET) * machine->common.data_unit);
        break;
    case RESTORE:
    case RESTORE_EXTENDED:
        if (number < FG_REGISTER_COUNT)
            result = machine->initial.registers[number];
        break;
    case UNDEFINED:
        result.kind = FG_RULE_UNDEFINED;
        break;
    case REGISTER:
        result = rule(FG_RULE_VALUE, next_varint(reader, false), 0);
        break;
    case EXPRESSION:
    case VALUE_EXPRESSION:
        result = next_expression(reader, operation == EXPRESSION);
        break;
    case SAME_VALUE:
        break;
    default:
        reader->has_failed = true;
    }
    if (number < FG_REGISTER_COUNT)
        machine->now.registers[number] = result;
}

static void run_one(struct machine *machine, struct reader *reader)
{
    const uint8_t byte = next_byte(reader), operand = byte & 0x3f;
    const enum operation operation = byte & 0xc0 ? byte & 0xc0 : byte;
    const struct common_part *common = &machine->common;
    struct fg_rule *top = &machine->now.top;
    switch (operation) {
    case NOP:
    case TOGGLE_SIGNED_RETURN:
        break;
    case ARGUMENTS_SIZE:
        next_varint(reader, false);
        break;
    case ADVANCE:
        machine->location += operand * common->code_unit;
        break;
    case ADVANCE_1:
    case ADVANCE_2:
    case ADVANCE_4:
        machine->location += next_fixed(reader, 1u << (operation - ADVANCE_1)) * common->code_unit;
        break;
    case REMEMBER_STATE:
        reader->has_failed |= machine->remembered_count == MOST_REMEMBERED_STATES;
        if (!reader->has_failed)
            machine->remembered[machine->remembered_count++] = machine->now;
        break;
    case RESTORE_STATE:
        reader->has_failed |= machine->remembered_count == 0;
        if (!reader->has_failed)
            machine->now = machine->remembered[--machine->remembered_count];
        break;
    case TOP:
    case TOP_SIGNED:
        *top = rule(FG_RULE_VALUE, next_varint(reader, false), 0);
        /* fall through */
    case TOP_OFFSET:
    case TOP_OFFSET_SIGNED:
        top->offset = (int32_t)(operation == TOP || operation == TOP_OFFSET
                                    ? next_varint(reader, false)
                                    : next_varint(reader, true) * common->data_unit);
        break;
    case TOP_REGISTER:
        *top = rule(FG_RULE_VALUE, next_varint(reader, false), (uint64_t)top->offset);
        break;
    case TOP_EXPRESSION:
        *top = next_expression(reader, false);
        break;
    case OFFSET:
    case RESTORE:
        define_register(machine, reader, operation, operand);
        break;
    default:
        define_register(machine, reader, operation, next_varint(reader, false));
    }
}

static bool run_until(struct machine *machine, struct reader *reader, uintptr_t address)
{
    while (!reader->has_failed && reader->at < reader->end && machine->location <= address)
        run_one(machine, reader);
    return !reader->has_failed;
}

bool fg_frame_rules_at(uintptr_t address, struct fg_frame_rules *rules)
{
    static struct machine machine;
    uintptr_t function;
    const uintptr_t description = fg_frame_description_near(address, false, &function);
    if (!description)
        return false;

    struct reader own = entry_at(description);
    struct reader shared = entry_at(description + 4 - next_fixed(&own, 4));
    const uintptr_t described = description + 8 + (int32_t)next_fixed(&own, 4);
    const uintptr_t size = next_fixed(&own, 4);
    machine = (struct machine){.location = function};
    if (described != function || address - function >= size ||
        !read_common_part(&shared, &machine.common) || !run_until(&machine, &shared, address))
        return false;

    machine.initial = machine.now;
    const uint64_t extras = machine.common.has_extras ? next_varint(&own, false) : 0;
    own.at += extras;
    if (!run_until(&machine, &own, address))
        return false;
    *rules = machine.now;
    rules->function = function;
    rules->function_size = size;
    rules->is_signal_frame = machine.common.is_signal_frame;
    return true;
}
