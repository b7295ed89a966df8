#include "stacks/native/call_instructions.h"

#include <string.h>

#include "stacks/memory.h"

#define UNKNOWN_TARGET UINTPTR_MAX
#define MAX_STUB_HOPS 4
#define SEARCHED_CODE_BYTES 1024

#if defined(__x86_64__)

#define SEARCHED_PROLOGUE_BYTES 64

static intptr_t displacement(const uint8_t *bytes)
{
    int32_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

/* The size of "call *operand", from its ModRM and SIB bytes. */
static size_t indirect_call_size(uint8_t modrm, uint8_t sib)
{
    const unsigned mode = modrm >> 6, base = modrm & 7;
    if (mode == 3)
        return 2;
    const bool is_absolute = mode == 0 && (base == 4 ? sib & 7 : base) == 5;
    return 2u + (base == 4) + (mode == 1 ? 1 : mode == 2 || is_absolute ? 4 : 0);
}

/* The target of the call before a return address: UNKNOWN_TARGET if indirect, 0 if not a call. */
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
            return UNKNOWN_TARGET;
    }
    return 0;
}

/* The target of a PLT entry, or 0 if the address is not one. */
static uintptr_t stub_target(uintptr_t address)
{
    uint8_t code[11];
    if (!fg_peek(code, address, sizeof code))
        return 0;
    size_t at = memcmp(code, "\xf3\x0f\x1e\xfa", 4) == 0 ? 4 : 0; /* endbr64 */
    at += code[at] == 0xf2;                                       /* bnd */
    if (code[at] != 0xff || code[at + 1] != 0x25)
        return 0;
    return fg_word_at(address + at + 6 + displacement(code + at + 2), false);
}

/* The target of the direct jump that these bytes would encode, or 0. */
static uintptr_t jump_target(const uint8_t *code, uintptr_t address)
{
    if (code[0] == 0xe9)
        return address + 5 + displacement(code + 1);
    return code[0] == 0xeb ? address + 2 + (int8_t)code[1] : 0;
}

size_t fg_min_frame_size(const struct fg_frame_rules *rules)
{
    int32_t pushed = 8;
    for (size_t i = 0; i < FG_REGISTER_COUNT; i++) {
        const struct fg_rule *rule = &rules->registers[i];
        if (rule->kind == FG_RULE_SAVED && rule->base == FG_CFA && -rule->offset > pushed)
            pushed = -rule->offset;
    }
    uint8_t code[SEARCHED_PROLOGUE_BYTES + 7];
    const bool is_read = fg_peek(code, rules->function, sizeof code);
    for (size_t at = 0; is_read && at < SEARCHED_PROLOGUE_BYTES && at < rules->function_size;
         at++) {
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

#define MAX_STUB_LENGTH 6 /* instructions */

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
    return (instruction & 0xfefff000) == 0xd63f0000 ? UNKNOWN_TARGET : 0; /* blr, blraa, blrab */
}

static uintptr_t stub_target(uintptr_t address)
{
    uint32_t code[2];
    if (!fg_peek(code, address, sizeof code))
        return 0;
    const uint32_t first = code[code[0] == 0xd503245f];             /* bti c */
    return (first & 0x9f00001f) == 0x90000010 ? UNKNOWN_TARGET : 0; /* adrp x16 */
}

bool fg_is_in_stub(uintptr_t address)
{
    uint32_t instruction;
    for (size_t i = 0; i < MAX_STUB_LENGTH && fg_peek(&instruction, address + 4 * i, 4); i++) {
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

size_t fg_min_frame_size(const struct fg_frame_rules *rules)
{
    return rules->cfa.offset > 0 ? (size_t)rules->cfa.offset : 0;
}

#endif

static uintptr_t follow_stubs(uintptr_t target, uintptr_t function)
{
    uintptr_t next;
    for (int hop = 0; hop < MAX_STUB_HOPS && target != function && (next = stub_target(target));
         hop++)
        target = next;
    return target;
}

static bool has_tail_call_to(uintptr_t start, uintptr_t function)
{
    static struct fg_frame_rules rules;
    static uint8_t code[SEARCHED_CODE_BYTES + 4];
    if (!fg_frame_rules_at(start, &rules))
        return false;
    const size_t size =
        rules.function_size < SEARCHED_CODE_BYTES ? rules.function_size : SEARCHED_CODE_BYTES;
    if (!fg_peek(code, start, size + 4))
        return false;
    for (size_t at = 0; at < size; at++) {
        const uintptr_t target = jump_target(code + at, start + at);
        if (target && target - start >= size && follow_stubs(target, function) == function)
            return true;
    }
    return false;
}

bool fg_follows_call(uintptr_t return_address)
{
    return call_target(return_address) != 0;
}

enum fg_call_match fg_match_call(uintptr_t return_address, uintptr_t function)
{
    const uintptr_t target = follow_stubs(call_target(return_address), function);
    if (target == UNKNOWN_TARGET)
        return FG_CALL_MAYBE;
    return target == function || (target && has_tail_call_to(target, function)) ? FG_CALL_YES
                                                                                : FG_CALL_NO;
}
