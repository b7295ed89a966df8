#include "stacks/native/eh_frame.h"

#include <string.h>

#include "loader/objects.h"
#include "stacks/memory.h"

#define MAX_REMEMBERED_STATES 4
#define MAX_ENTRY_SIZE (1u << 20)
#define DW_EH_PE_PCREL_SDATA4 0x1b
#define DW_OP_DEREF 0x06
#define DW_OP_BREG0 0x70

struct eh_frame_hdr {
    uint8_t version, frames_encoding, count_encoding, table_encoding;
    int32_t frames;
    uint32_t count;
};

/* Only the encoding that every linker writes is supported: a sorted table of 32-bit offsets. */
static bool has_usual_encoding(const struct eh_frame_hdr *index)
{
    return index->version == 1 && index->frames_encoding == DW_EH_PE_PCREL_SDATA4 &&
           index->count_encoding == 0x03 && index->table_encoding == 0x3b && index->count > 0;
}

uintptr_t fg_find_fde(uintptr_t address, bool stable, uintptr_t *function)
{
    struct fg_extent extent;
    struct eh_frame_hdr index;
    if (!fg_object_at(address, &extent) || !extent.unwind_index ||
        !fg_load(&index, extent.unwind_index, sizeof index, stable) || !has_usual_encoding(&index))
        return 0;

    struct {
        int32_t function, fde;
    } entry;
    uintptr_t found = 0;
    for (size_t low = 0, high = index.count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (!fg_load(&entry, extent.unwind_index + sizeof index + middle * sizeof entry,
                     sizeof entry, stable))
            return 0;
        if (extent.unwind_index + entry.function <= address) {
            *function = extent.unwind_index + entry.function;
            found = extent.unwind_index + entry.fde;
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return found;
}

static uint64_t next_fixed(struct fg_byte_reader *reader, unsigned size)
{
    uint64_t value = 0;
    for (unsigned i = 0; i < size; i++)
        value |= (uint64_t)fg_next_byte(reader) << 8 * i;
    return value;
}

static uint64_t next_leb128(struct fg_byte_reader *reader, bool is_signed)
{
    uint64_t value = 0;
    unsigned shift = 0;
    uint8_t byte;
    do {
        byte = fg_next_byte(reader);
        value |= (uint64_t)(byte & 0x7f) << shift;
        shift += 7;
    } while (byte & 0x80 && shift < 64);
    return is_signed && byte & 0x40 && shift < 64 ? value | ~UINT64_C(0) << shift : value;
}

static struct fg_byte_reader entry_at(uintptr_t address)
{
    uint32_t size = 0;
    const bool is_read = fg_peek(&size, address, sizeof size) && size <= MAX_ENTRY_SIZE;
    return (struct fg_byte_reader){
        .at = address + 4, .end = address + 4 + size, .has_failed = !is_read};
}

/* The fields of a common information entry, which apply to all of its FDEs. */
struct cie {
    uint64_t code_alignment, data_alignment;
    bool has_augmentation_data, is_signal_frame;
};

static bool read_cie(struct fg_byte_reader *reader, struct cie *cie)
{
    if (next_fixed(reader, 4) != 0)
        return false;
    fg_next_byte(reader); /* the version */
    char augmentation[8];
    for (size_t i = 0; (augmentation[i] = (char)fg_next_byte(reader)); i++) {
        if (i + 1 == sizeof augmentation)
            return false;
    }
    cie->has_augmentation_data = augmentation[0] == 'z';
    cie->is_signal_frame = strchr(augmentation, 'S') != NULL;
    cie->code_alignment = next_leb128(reader, false);
    cie->data_alignment = next_leb128(reader, true);
    if (next_leb128(reader, false) != FG_RETURN_ADDRESS)
        return false;
    const uint64_t augmentation_size = cie->has_augmentation_data ? next_leb128(reader, false) : 0;
    reader->at += augmentation_size;
    return !reader->has_failed;
}

static struct fg_rule rule(enum fg_rule_kind kind, uint64_t base, uint64_t offset)
{
    if (base >= FG_REGISTER_COUNT && base != FG_CFA)
        kind = FG_RULE_UNSUPPORTED;
    return (struct fg_rule){(uint8_t)kind, (uint8_t)base, (int32_t)offset};
}

/* Supports only "register + offset", optionally dereferenced: enough for signal frames and
 * realigned stacks. */
static struct fg_rule next_expression(struct fg_byte_reader *reader, bool gives_address)
{
    const uint64_t size = next_leb128(reader, false), end = reader->at + size;
    const uint64_t base = (uint64_t)fg_next_byte(reader) - DW_OP_BREG0;
    const uint64_t offset = next_leb128(reader, true);
    enum fg_rule_kind kind = FG_RULE_UNSUPPORTED;
    if (reader->at == end)
        kind = gives_address ? FG_RULE_SAVED : FG_RULE_VALUE;
    else if (!gives_address && reader->at + 1 == end && fg_next_byte(reader) == DW_OP_DEREF)
        kind = FG_RULE_SAVED;
    reader->has_failed |= end < reader->at;
    reader->at = end;
    return rule(kind, base, offset);
}

/* DWARF's DW_CFA_* codes. The last three carry an operand in their low six bits. */
enum operation {
    NOP = 0x00,
    ADVANCE_LOC1 = 0x02,
    ADVANCE_LOC2,
    ADVANCE_LOC4,
    OFFSET_EXTENDED,
    RESTORE_EXTENDED,
    UNDEFINED,
    SAME_VALUE,
    REGISTER,
    REMEMBER_STATE,
    RESTORE_STATE,
    DEF_CFA,
    DEF_CFA_REGISTER,
    DEF_CFA_OFFSET,
    DEF_CFA_EXPRESSION,
    EXPRESSION,
    OFFSET_EXTENDED_SF,
    DEF_CFA_SF,
    DEF_CFA_OFFSET_SF,
    VAL_OFFSET,
    VAL_OFFSET_SF,
    VAL_EXPRESSION,
    AARCH64_NEGATE_RA_STATE = 0x2d,
    GNU_ARGS_SIZE,
    ADVANCE_LOC = 0x40,
    OFFSET = 0x80,
    RESTORE = 0xc0,
};

struct cfi_state {
    struct cie cie;
    uintptr_t location;
    struct fg_frame_rules now, initial, remembered[MAX_REMEMBERED_STATES];
    size_t remembered_count;
};

static void define_register(struct cfi_state *state, struct fg_byte_reader *reader,
                            enum operation operation, uint64_t number)
{
    struct fg_rule result = {FG_RULE_UNCHANGED, 0, 0};
    switch (operation) {
    case OFFSET:
    case OFFSET_EXTENDED:
    case OFFSET_EXTENDED_SF:
        result =
            rule(FG_RULE_SAVED, FG_CFA,
                 next_leb128(reader, operation == OFFSET_EXTENDED_SF) * state->cie.data_alignment);
        break;
    case VAL_OFFSET:
    case VAL_OFFSET_SF:
        result = rule(FG_RULE_VALUE, FG_CFA,
                      next_leb128(reader, operation != VAL_OFFSET) * state->cie.data_alignment);
        break;
    case RESTORE:
    case RESTORE_EXTENDED:
        if (number < FG_REGISTER_COUNT)
            result = state->initial.registers[number];
        break;
    case UNDEFINED:
        result.kind = FG_RULE_UNDEFINED;
        break;
    case REGISTER:
        result = rule(FG_RULE_VALUE, next_leb128(reader, false), 0);
        break;
    case EXPRESSION:
    case VAL_EXPRESSION:
        result = next_expression(reader, operation == EXPRESSION);
        break;
    case SAME_VALUE:
        break;
    default:
        reader->has_failed = true;
    }
    if (number < FG_REGISTER_COUNT)
        state->now.registers[number] = result;
}

static void run_instruction(struct cfi_state *state, struct fg_byte_reader *reader)
{
    const uint8_t byte = fg_next_byte(reader), operand = byte & 0x3f;
    const enum operation operation = byte & 0xc0 ? byte & 0xc0 : byte;
    const struct cie *cie = &state->cie;
    struct fg_rule *cfa = &state->now.cfa;
    switch (operation) {
    case NOP:
    case AARCH64_NEGATE_RA_STATE:
        break;
    case GNU_ARGS_SIZE:
        next_leb128(reader, false);
        break;
    case ADVANCE_LOC:
        state->location += operand * cie->code_alignment;
        break;
    case ADVANCE_LOC1:
    case ADVANCE_LOC2:
    case ADVANCE_LOC4:
        state->location +=
            next_fixed(reader, 1u << (operation - ADVANCE_LOC1)) * cie->code_alignment;
        break;
    case REMEMBER_STATE:
        reader->has_failed |= state->remembered_count == MAX_REMEMBERED_STATES;
        if (!reader->has_failed)
            state->remembered[state->remembered_count++] = state->now;
        break;
    case RESTORE_STATE:
        reader->has_failed |= state->remembered_count == 0;
        if (!reader->has_failed)
            state->now = state->remembered[--state->remembered_count];
        break;
    case DEF_CFA:
    case DEF_CFA_SF:
        *cfa = rule(FG_RULE_VALUE, next_leb128(reader, false), 0);
        /* fall through */
    case DEF_CFA_OFFSET:
    case DEF_CFA_OFFSET_SF:
        cfa->offset = (int32_t)(operation == DEF_CFA || operation == DEF_CFA_OFFSET
                                    ? next_leb128(reader, false)
                                    : next_leb128(reader, true) * cie->data_alignment);
        break;
    case DEF_CFA_REGISTER:
        *cfa = rule(FG_RULE_VALUE, next_leb128(reader, false), (uint64_t)cfa->offset);
        break;
    case DEF_CFA_EXPRESSION:
        *cfa = next_expression(reader, false);
        break;
    case OFFSET:
    case RESTORE:
        define_register(state, reader, operation, operand);
        break;
    default:
        define_register(state, reader, operation, next_leb128(reader, false));
    }
}

static bool run_until(struct cfi_state *state, struct fg_byte_reader *reader, uintptr_t address)
{
    while (!reader->has_failed && reader->at < reader->end && state->location <= address)
        run_instruction(state, reader);
    return !reader->has_failed;
}

bool fg_frame_rules_at(uintptr_t address, struct fg_frame_rules *rules)
{
    static struct cfi_state state;
    uintptr_t function;
    const uintptr_t fde = fg_find_fde(address, false, &function);
    if (!fde)
        return false;

    struct fg_byte_reader fde_reader = entry_at(fde);
    struct fg_byte_reader cie_reader = entry_at(fde + 4 - next_fixed(&fde_reader, 4));
    const uintptr_t fde_start = fde + 8 + (int32_t)next_fixed(&fde_reader, 4);
    const uintptr_t size = next_fixed(&fde_reader, 4);
    state = (struct cfi_state){.location = function};
    if (fde_start != function || address - function >= size || !read_cie(&cie_reader, &state.cie) ||
        !run_until(&state, &cie_reader, address))
        return false;

    state.initial = state.now;
    const uint64_t augmentation_size =
        state.cie.has_augmentation_data ? next_leb128(&fde_reader, false) : 0;
    fde_reader.at += augmentation_size;
    if (!run_until(&state, &fde_reader, address))
        return false;
    *rules = state.now;
    rules->function = function;
    rules->function_size = size;
    rules->is_signal_frame = state.cie.is_signal_frame;
    return true;
}
