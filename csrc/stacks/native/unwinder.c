#include "stacks/native/unwinder.h"

#include <signal.h>
#include <string.h>
#include <ucontext.h>

#include "stacks/native/call_instructions.h"

#define SEARCHED_STACK_BYTES (64 * 1024)
#define STACK_ALIGNMENT 16
#define FRAMES_TO_CONFIRM 8
#define MAX_SCAN_STEPS 1000

/* Pointer authentication on aarch64 uses the bits of a return address above these. */
#define ADDRESS_BITS ((UINT64_C(1) << 48) - 1)

enum outcome {
    STEPPED,
    OUTERMOST,
    MISSING_REGISTER,
    FAILED,
};

static const struct fg_stack_copy *stack_copy;

static bool read_stack(uintptr_t address, uintptr_t *word)
{
    if (!stack_copy)
        return fg_peek(word, address, sizeof *word);
    const uintptr_t offset = address - stack_copy->start;
    if (offset > stack_copy->size || stack_copy->size - offset < sizeof *word)
        return false;
    memcpy(word, stack_copy->bytes + offset, sizeof *word);
    return true;
}

static uintptr_t pc_of(const struct fg_registers *frame)
{
    return frame->next_instruction - frame->is_in_call;
}

static bool apply(const struct fg_rule *rule, const struct fg_registers *frame, uintptr_t cfa,
                  uintptr_t *value)
{
    if ((rule->kind != FG_RULE_VALUE && rule->kind != FG_RULE_SAVED) ||
        (rule->base != FG_CFA && !fg_register_is_known(frame, rule->base)))
        return false;
    *value = (rule->base == FG_CFA ? cfa : frame->values[rule->base]) + rule->offset;
    return rule->kind == FG_RULE_VALUE || read_stack(*value, value);
}

static bool find_cfa(const struct fg_registers *frame, const struct fg_frame_rules *rules,
                     uintptr_t *cfa)
{
    if (apply(&rules->cfa, frame, 0, cfa))
        return true;
    /* After a stack scan on aarch64, only the frame pointer is known. It points at its slot. */
    const struct fg_rule *saved = &rules->registers[FG_FRAME_POINTER];
    *cfa = frame->values[FG_FRAME_POINTER] - saved->offset;
    return !fg_register_is_known(frame, FG_STACK_POINTER) &&
           fg_register_is_known(frame, FG_FRAME_POINTER) && saved->kind == FG_RULE_SAVED;
}

#if defined(__aarch64__)
/* The kernel's signal trampoline has no unwind information on aarch64. */
static bool is_sigreturn(uintptr_t address)
{
    uint32_t code[2]; /* mov x8, #SYS_rt_sigreturn; svc #0 */
    return fg_peek(code, address, sizeof code) && code[0] == 0xd2801168 && code[1] == 0xd4000001;
}

static enum outcome step_out_of_handler(struct fg_registers *frame)
{
    if (!fg_register_is_known(frame, FG_STACK_POINTER))
        return FAILED;
    /* The kernel saved x0 to x30, sp and pc in a row. */
    uintptr_t saved = frame->values[FG_STACK_POINTER] + sizeof(siginfo_t) +
                      offsetof(ucontext_t, uc_mcontext.regs);
    struct fg_registers interrupted = {.known = UINT32_MAX};
    for (unsigned i = 0; i < FG_REGISTER_COUNT; i++, saved += sizeof saved) {
        if (!read_stack(saved, &interrupted.values[i]))
            return FAILED;
    }
    if (!read_stack(saved, &interrupted.next_instruction))
        return FAILED;
    *frame = interrupted;
    return STEPPED;
}
#endif

static bool is_return_address(uintptr_t address)
{
#if defined(__aarch64__)
    if (is_sigreturn(address))
        return true;
#endif
    /* A signal handler returns to the trampoline, which no call instruction precedes. */
    static struct fg_frame_rules rules;
    return fg_follows_call(address) ||
           (fg_frame_rules_at(address - 1, &rules) && rules.is_signal_frame);
}

static enum outcome step_from(uintptr_t cfa, const struct fg_frame_rules *rules,
                              struct fg_registers *frame)
{
    struct fg_registers caller = {.is_in_call = !rules->is_signal_frame};
    for (unsigned i = 0; i < FG_REGISTER_COUNT; i++) {
        uintptr_t value = frame->values[i];
        if (rules->registers[i].kind == FG_RULE_UNCHANGED
                ? fg_register_is_known(frame, i)
                : apply(&rules->registers[i], frame, cfa, &value))
            fg_register_set(&caller, i, value);
    }
    if (!fg_register_is_known(&caller, FG_RETURN_ADDRESS))
        return rules->registers[FG_RETURN_ADDRESS].kind == FG_RULE_UNCHANGED ? MISSING_REGISTER
                                                                             : FAILED;
    caller.next_instruction = caller.values[FG_RETURN_ADDRESS] & ADDRESS_BITS;
    caller.known &= ~(UINT32_C(1) << FG_RETURN_ADDRESS);
    fg_register_set(&caller, FG_STACK_POINTER, cfa);
    if (caller.is_in_call &&
        (cfa < frame->values[FG_STACK_POINTER] || !is_return_address(caller.next_instruction)))
        return FAILED;
    *frame = caller;
    return STEPPED;
}

static bool find_rules(const struct fg_registers *frame, struct fg_frame_rules *rules)
{
    if (fg_frame_rules_at(pc_of(frame), rules))
        return true;
#if defined(__aarch64__)
    /* Linker stubs have no unwind information on aarch64. They change neither sp nor x30. */
    if (!frame->is_in_call && fg_is_in_stub(frame->next_instruction)) {
        *rules = (struct fg_frame_rules){.cfa = {FG_RULE_VALUE, FG_STACK_POINTER, 0}};
        return true;
    }
#endif
    return false;
}

static enum outcome step(struct fg_registers *frame, struct fg_frame_rules *rules)
{
    uintptr_t cfa;
#if defined(__aarch64__)
    if (is_sigreturn(frame->next_instruction))
        return step_out_of_handler(frame);
#endif
    if (!find_rules(frame, rules))
        return FAILED;
    if (rules->registers[FG_RETURN_ADDRESS].kind == FG_RULE_UNDEFINED)
        return OUTERMOST;
    if (find_cfa(frame, rules, &cfa))
        return step_from(cfa, rules, frame);
    return rules->cfa.kind == FG_RULE_UNSUPPORTED || fg_register_is_known(frame, rules->cfa.base)
               ? FAILED
               : MISSING_REGISTER;
}

/* Tries one step, assuming that the frame pointer and the return address are saved at "record". */
static enum fg_call_match try_frame_record(uintptr_t record, const struct fg_frame_rules *rules,
                                           struct fg_registers *frame)
{
    uintptr_t cfa;
#if defined(__x86_64__)
    fg_register_set(frame, FG_FRAME_POINTER, record);
    if (!find_cfa(frame, rules, &cfa))
        return FG_CALL_NO;
#else
    const struct fg_rule *saved = &rules->registers[FG_FRAME_POINTER];
    cfa = record - saved->offset;
    if (saved->kind != FG_RULE_SAVED) {
        /* A leaf's return address is in x30. This record is its caller's, which is skipped. */
        uintptr_t outer_record, return_address;
        if (!read_stack(record, &outer_record) || outer_record <= record ||
            !read_stack(record + 8, &return_address))
            return FG_CALL_NO;
        *frame = (struct fg_registers){.next_instruction = return_address & ADDRESS_BITS,
                                       .is_in_call = true};
        fg_register_set(frame, FG_FRAME_POINTER, outer_record);
        return FG_CALL_MAYBE;
    }
#endif
    return step_from(cfa, rules, frame) == STEPPED
               ? fg_match_call(frame->next_instruction, rules->function)
               : FG_CALL_NO;
}

struct scan {
    uintptr_t start;
    int steps_left;
    bool frame_pointer_matters;
    struct visit {
        bool is_visited;
        uint32_t frame_pointer;
    } visits[SEARCHED_STACK_BYTES / STACK_ALIGNMENT]; /* indexed by stack pointer */
};

/* Returns false if an earlier candidate that failed passed through the same frame. */
static bool mark_visited(struct scan *scan, const struct fg_registers *frame)
{
    const size_t index = (frame->values[FG_STACK_POINTER] - scan->start) / STACK_ALIGNMENT;
    if (index >= FG_COUNT(scan->visits))
        return true;
    const struct visit last = scan->visits[index];
    const uint32_t frame_pointer = (uint32_t)frame->values[FG_FRAME_POINTER];
    scan->visits[index] = (struct visit){true, frame_pointer};
    return !last.is_visited || (scan->frame_pointer_matters && last.frame_pointer != frame_pointer);
}

/* Checks a candidate caller by unwinding further. A stale return address from an earlier call
 * leads either nowhere, or to the function's real caller, which then replaces the candidate. */
static bool confirm_caller(struct fg_registers *caller, enum fg_call_match match,
                           uintptr_t function, struct scan *scan)
{
    struct fg_registers frame = *caller;
    struct fg_frame_rules rules = {0};
    for (int steps = 0; match != FG_CALL_NO && scan->steps_left-- > 0; steps++) {
        if (match == FG_CALL_YES && steps >= FRAMES_TO_CONFIRM)
            return true;
        if (match == FG_CALL_MAYBE && !mark_visited(scan, &frame))
            return false;
        const enum outcome outcome = step(&frame, &rules);
        scan->frame_pointer_matters |= rules.cfa.base != FG_STACK_POINTER;
        if (outcome != STEPPED)
            return outcome == OUTERMOST;
        if (match == FG_CALL_MAYBE && rules.function != function &&
            fg_match_call(frame.next_instruction, function) == FG_CALL_YES) {
            *caller = frame;
            /* Keep only the stack pointer: the other registers came from stale frames. */
            caller->known &= UINT32_C(1) << FG_STACK_POINTER;
            return true;
        }
    }
    return false;
}

/* /proc gives only a blocked thread's stack pointer and pc, but some frames need the frame pointer
 * too. For those, scan the stack for the frame record. */
static enum outcome scan_stack(struct fg_registers *frame, const struct fg_frame_rules *rules)
{
    if (!fg_register_is_known(frame, FG_STACK_POINTER))
        return FAILED;
    const size_t frame_size = fg_min_frame_size(rules);
    uintptr_t start = frame->values[FG_STACK_POINTER] + (frame_size > 16 ? frame_size - 16 : 0);
#if defined(__aarch64__)
    if (rules->registers[FG_FRAME_POINTER].kind == FG_RULE_SAVED)
        start = frame->values[FG_STACK_POINTER]; /* The record is below the locals. */
#endif
    start += -start % STACK_ALIGNMENT;

    static struct scan scan;
    scan = (struct scan){.start = start, .steps_left = MAX_SCAN_STEPS};
    uintptr_t return_address;
    for (uintptr_t record = start; record < start + SEARCHED_STACK_BYTES && scan.steps_left > 0 &&
                                   read_stack(record + 8, &return_address);
         record += STACK_ALIGNMENT) {
        if (!fg_follows_call(return_address & ADDRESS_BITS))
            continue;
        struct fg_registers caller = *frame;
        const enum fg_call_match match = try_frame_record(record, rules, &caller);
        if (confirm_caller(&caller, match, rules->function, &scan)) {
            *frame = caller;
            return STEPPED;
        }
    }
    return FAILED;
}

void fg_unwind(const struct fg_registers *registers, const struct fg_stack_copy *copy,
               struct fg_trace *trace)
{
    struct fg_registers frame = *registers;
    struct fg_frame_rules rules;
    struct fg_extent extent;
    stack_copy = copy;
    trace->depth = 0;
    for (int steps = 0; steps < 2 * FG_MAX_NATIVE_FRAMES && trace->depth < FG_MAX_NATIVE_FRAMES &&
                        fg_object_at(pc_of(&frame), &extent);
         steps++) {
        if (!fg_object_is_shim(&extent.object))
            trace->addresses[trace->depth++] = pc_of(&frame);
        const enum outcome outcome = step(&frame, &rules);
        if ((outcome == MISSING_REGISTER ? scan_stack(&frame, &rules) : outcome) != STEPPED)
            return;
    }
}
