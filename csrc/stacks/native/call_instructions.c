#include "stacks/native/call_instructions.h"

#include <string.h>

#define ANYWHERE UINTPTR_MAX
#define MOST_HOPS 4
#define SEARCHED_FOR_TAIL_CALLS 1024

#if defined(__x86_64__)

#define SEARCHED_PROLOGUE 64

static intptr_t displacement(const uint8_t *bytes)
{
    int32_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

static uintptr_t word_at(uintptr_t address)
{
    uintptr_t word;
    return fg_peek(&word, address, sizeof word) ? word : 0;
}

/* Of "call *operand", from its second and third bytes. */
static size_t indirect_call_size(uint8_t form, uint8_t index)
{
    const unsigned mode = form >> 6, base = form & 7;
    if (mode == 3)
        return 2;
    const bool is_absolute = mode == 0 && (base == 4 ? index & 7 : base) == 5;
    return 2u + (base == 4) + (mode == 1 ? 1 : mode == 2 || is_absolute ? 4 : 0);
}

/* Where the call before a return address went: ANYWHERE if a register said, 0 if there is none. */
static uintptr_t call_target(uintptr_t return_address)
{
    uint8_t code[9] = {0};
    const uint8_t *end = code + 8;
    char is_mapped;
    if (!fg_peek(code, return_address - 8, 8))
        return 0;
    if (end[-5] == 0xe8 && fg_peek(&is_mapped, return_address + displacement(end - 4), 1))
        return return_address + displacement(end - 4);
    for (const uint8_t *at = end - 2; at > code; at--) {
        if (at[0] == 0xff && (at[1] >> 3 & 7) == 2 && at + indirect_call_size(at[1], at[2]) == end)
            return ANYWHERE;
    }
    return 0;
}

/* Where an entry of the linkage table jumps, or 0 if this is none. */
static uintptr_t stub_target(uintptr_t address)
{
    uint8_t code[11];
    if (!fg_peek(code, address, sizeof code))
        return 0;
    size_t at = memcmp(code, "\xf3\x0f\x1e\xfa", 4) == 0 ? 4 : 0; /* endbr64 */
    at += code[at] == 0xf2;                                       /* bnd */
    if (code[at] != 0xff || code[at + 1] != 0x25)
        return 0;
    return word_at(address + at + 6 + displacement(code + at + 2));
}

/* Where these bytes would jump if an instruction started there, or 0. */
static uintptr_t jump_target(const uint8_t *code, uintptr_t address)
{
    if (code[0] == 0xe9)
        return address + 5 + displacement(code + 1);
    return code[0] == 0xeb ? address + 2 + (int8_t)code[1] : 0;
}

size_t fg_least_frame_size(const struct fg_frame_rules *rules)
{
    int32_t pushed = 8;
    for (size_t i = 0; i < FG_REGISTER_COUNT; i++) {
        const struct fg_rule *rule = &rules->registers[i];
        if (rule->kind == FG_RULE_SAVED && rule->base == FG_FRAME_TOP && -rule->offset > pushed)
            pushed = -rule->offset;
    }
    uint8_t code[SEARCHED_PROLOGUE + 7];
    const bool is_read = fg_peek(code, rules->function, sizeof code);
    for (size_t at = 0; is_read && at < SEARCHED_PROLOGUE && at < rules->function_size; at++) {
        intptr_t reserved = 0; /* by "sub $size, %rsp" */
        if (memcmp(code + at, "\x48\x83\xec", 3) == 0)
            reserved = (int8_t)code[at + 3];
        else if (memcmp(code + at, "\x48\x81\xec", 3) == 0)
            reserved = displacement(code + at + 3);
        if (reserved > 0)
            return (size_t)(pushed + reserved);
    }
    return (size_t)pushed;
}

#else

#define LONGEST_STUB 6 /* instructions */

static uintptr_t branch_target(uint32_t instruction, uintptr_t address)
{
    return address + (uintptr_t)((int64_t)(int32_t)(instruction << 6) >> 4);
}

static uintptr_t call_target(uintptr_t return_address)
{
    uint32_t instruction;
    if (return_address % 4 || !fg_peek(&instruction, return_address - 4, 4))
        return 0;
    if (instruction >> 26 == 0x25) /* bl */
        return branch_target(instruction, return_address - 4);
    return (instruction & 0xfefff000) == 0xd63f0000 ? ANYWHERE : 0; /* blr and its signed kin */
}

static uintptr_t stub_target(uintptr_t address)
{
    uint32_t code[2];
    if (!fg_peek(code, address, sizeof code))
        return 0;
    const uint32_t first = code[code[0] == 0xd503245f];       /* bti c */
    return (first & 0x9f00001f) == 0x90000010 ? ANYWHERE : 0; /* adrp x16 */
}

bool fg_is_in_stub(uintptr_t address)
{
    uint32_t instruction;
    for (size_t i = 0; i < LONGEST_STUB && fg_peek(&instruction, address + 4 * i, 4); i++) {
        if ((instruction & ~0x20u) == 0xd61f0200) /* br x16, br x17 */
            return true;
    }
    return false;
}

static uintptr_t jump_target(const uint8_t *code, uintptr_t address)
{
    uint32_t instruction;
    memcpy(&instruction, code, sizeof instruction);
    return address % 4 == 0 && instruction >> 26 == 0x05 ? branch_target(instruction, address) : 0;
}

size_t fg_least_frame_size(const struct fg_frame_rules *rules)
{
    return rules->top.offset > 0 ? (size_t)rules->top.offset : 0;
}

#endif

static uintptr_t past_stubs(uintptr_t target, uintptr_t function)
{
    uintptr_t next;
    for (int hop = 0; hop < MOST_HOPS && target != function && (next = stub_target(target)); hop++)
        target = next;
    return target;
}

static bool ends_by_jumping_to(uintptr_t start, uintptr_t function)
{
    static struct fg_frame_rules rules;
    static uint8_t code[SEARCHED_FOR_TAIL_CALLS + 4];
    if (!fg_frame_rules_at(start, &rules))
        return false;
    const size_t size = rules.function_size < SEARCHED_FOR_TAIL_CALLS ? rules.function_size
                                                                      : SEARCHED_FOR_TAIL_CALLS;
    if (!fg_peek(code, start, size + 4))
        return false;
    for (size_t at = 0; at < size; at++) {
        const uintptr_t target = jump_target(code + at, start + at);
        if (target && target - start >= size && past_stubs(target, function) == function)
            return true;
    }
    return false;
}

bool fg_follows_call(uintptr_t return_address)
{
    return call_target(return_address) != 0;
}

enum fg_evidence fg_has_called(uintptr_t return_address, uintptr_t function)
{
    const uintptr_t target = past_stubs(call_target(return_address), function);
    if (target == ANYWHERE)
        return FG_PERHAPS;
    return target == function || (target && ends_by_jumping_to(target, function)) ? FG_SURELY
                                                                                  : FG_NEVER;
}
