#include "stacks/native/unwinder.h"

#include <signal.h>
#include <string.h>
#include <ucontext.h>

#include "stacks/native/call_instructions.h"

#define SEARCHED_STACK_BYTES (64 * 1024)
#define STACK_ALIGNMENT 16
#define CONVINCING_FRAMES 8
#define MOST_TRIAL_STEPS 1000

/* aarch64 signs return addresses in the bits above these. */
#define ADDRESS_BITS ((UINT64_C(1) << 48) - 1)

enum outcome {
    STEPPED,
    OUTERMOST,
    LACKS_REGISTER,
    LOST,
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

static uintptr_t place_of(const struct fg_registers *frame)
{
    return frame->next_instruction - frame->is_in_call;
}

static bool apply(const struct fg_rule *rule, const struct fg_registers *frame, uintptr_t top,
                  uintptr_t *value)
{
    if ((rule->kind != FG_RULE_VALUE && rule->kind != FG_RULE_SAVED) ||
        (rule->base != FG_FRAME_TOP && !fg_register_is_known(frame, rule->base)))
        return false;
    *value = (rule->base == FG_FRAME_TOP ? top : frame->values[rule->base]) + rule->offset;
    return rule->kind == FG_RULE_VALUE || read_stack(*value, value);
}

static bool find_top(const struct fg_registers *frame, const struct fg_frame_rules *rules,
                     uintptr_t *top)
{
    if (apply(&rules->top, frame, 0, top))
        return true;
    /* After a search on aarch64 only the frame pointer is known. It points at its saved self. */
    const struct fg_rule *saved = &rules->registers[FG_FRAME_POINTER];
    *top = frame->values[FG_FRAME_POINTER] - saved->offset;
    return !fg_register_is_known(frame, FG_STACK_POINTER) &&
           fg_register_is_known(frame, FG_FRAME_POINTER) && saved->kind == FG_RULE_SAVED;
}

#if defined(__aarch64__)
/* The kernel's code for leaving a signal handler has no frame rules here. */
static bool leaves_handler(uintptr_t address)
{
    uint32_t code[2]; /* mov x8, #SYS_rt_sigreturn; svc #0 */
    return fg_peek(code, address, sizeof code) && code[0] == 0xd2801168 && code[1] == 0xd4000001;
}

static enum outcome step_out_of_handler(struct fg_registers *frame)
{
    if (!fg_register_is_known(frame, FG_STACK_POINTER))
        return LOST;
    /* The kernel saved x0 to x30, sp and pc in a row. */
    uintptr_t saved = frame->values[FG_STACK_POINTER] + sizeof(siginfo_t) +
                      offsetof(ucontext_t, uc_mcontext.regs);
    struct fg_registers interrupted = {.known = UINT32_MAX};
    for (unsigned i = 0; i < FG_REGISTER_COUNT; i++, saved += sizeof saved) {
        if (!read_stack(saved, &interrupted.values[i]))
            return LOST;
    }
    if (!read_stack(saved, &interrupted.next_instruction))
        return LOST;
    *frame = interrupted;
    return STEPPED;
}
#endif

static bool is_return_address(uintptr_t address)
{
#if defined(__aarch64__)
    if (leaves_handler(address))
        return true;
#endif
    /* A signal handler returns to code that never called it. */
    static struct fg_frame_rules rules;
    return fg_follows_call(address) ||
           (fg_frame_rules_at(address - 1, &rules) && rules.is_signal_frame);
}

static enum outcome step_from(uintptr_t top, const struct fg_frame_rules *rules,
                              struct fg_registers *frame)
{
    struct fg_registers caller = {.is_in_call = !rules->is_signal_frame};
    for (unsigned i = 0; i < FG_REGISTER_COUNT; i++) {
        uintptr_t value = frame->values[i];
        if (rules->registers[i].kind == FG_RULE_UNCHANGED
                ? fg_register_is_known(frame, i)
                : apply(&rules->registers[i], frame, top, &value))
            fg_register_set(&caller, i, value);
    }
    if (!fg_register_is_known(&caller, FG_RETURN_ADDRESS))
        return rules->registers[FG_RETURN_ADDRESS].kind == FG_RULE_UNCHANGED ? LACKS_REGISTER
                                                                             : LOST;
    caller.next_instruction = caller.values[FG_RETURN_ADDRESS] & ADDRESS_BITS;
    caller.known &= ~(UINT32_C(1) << FG_RETURN_ADDRESS);
    fg_register_set(&caller, FG_STACK_POINTER, top);
    if (caller.is_in_call &&
        (top < frame->values[FG_STACK_POINTER] || !is_return_address(caller.next_instruction)))
        return LOST;
    *frame = caller;
    return STEPPED;
}

static bool find_rules(const struct fg_registers *frame, struct fg_frame_rules *rules)
{
    if (fg_frame_rules_at(place_of(frame), rules))
        return true;
#if defined(__aarch64__)
    /* The linker writes no rules for its stubs here. They leave the stack and x30 alone. */
    if (!frame->is_in_call && fg_is_in_stub(frame->next_instruction)) {
        *rules = (struct fg_frame_rules){.top = {FG_RULE_VALUE, FG_STACK_POINTER, 0}};
        return true;
    }
#endif
    return false;
}

static enum outcome step(struct fg_registers *frame, struct fg_frame_rules *rules)
{
    uintptr_t top;
#if defined(__aarch64__)
    if (leaves_handler(frame->next_instruction))
        return step_out_of_handler(frame);
#endif
    if (!find_rules(frame, rules))
        return LOST;
    if (rules->registers[FG_RETURN_ADDRESS].kind == FG_RULE_UNDEFINED)
        return OUTERMOST;
    if (find_top(frame, rules, &top))
        return step_from(top, rules, frame);
    return rules->top.kind == FG_RULE_UNREADABLE || fg_register_is_known(frame, rules->top.base)
               ? LOST
               : LACKS_REGISTER;
}

/* Steps as if the frame pointer and the return address had been saved at "record". */
static enum fg_evidence suppose_record(uintptr_t record, const struct fg_frame_rules *rules,
                                       struct fg_registers *frame)
{
    uintptr_t top;
#if defined(__x86_64__)
    fg_register_set(frame, FG_FRAME_POINTER, record);
    if (!find_top(frame, rules, &top))
        return FG_NEVER;
#else
    const struct fg_rule *saved = &rules->registers[FG_FRAME_POINTER];
    top = record - saved->offset;
    if (saved->kind != FG_RULE_SAVED) {
        /* A leaf has its return address in a register. This record is its caller's, which we miss.
         */
        uintptr_t outer_record, return_address;
        if (!read_stack(record, &outer_record) || outer_record <= record ||
            !read_stack(record + 8, &return_address))
            return FG_NEVER;
        *frame = (struct fg_registers){.next_instruction = return_address & ADDRESS_BITS,
                                       .is_in_call = true};
        fg_register_set(frame, FG_FRAME_POINTER, outer_record);
        return FG_PERHAPS;
    }
#endif
    return step_from(top, rules, frame) == STEPPED
               ? fg_has_called(frame->next_instruction, rules->function)
               : FG_NEVER;
}

struct trials {
    uintptr_t start;
    int steps_left;
    bool frame_pointer_matters;
    struct visit {
        bool is_made;
        uint32_t frame_pointer;
    } visits[SEARCHED_STACK_BYTES / STACK_ALIGNMENT]; /* by a frame's stack pointer */
};

/* False if a chain that broke has been here before. */
static bool pass_through(struct trials *trials, const struct fg_registers *frame)
{
    const size_t index = (frame->values[FG_STACK_POINTER] - trials->start) / STACK_ALIGNMENT;
    if (index >= FG_COUNT(trials->visits))
        return true;
    const struct visit last = trials->visits[index];
    const uint32_t frame_pointer = (uint32_t)frame->values[FG_FRAME_POINTER];
    trials->visits[index] = (struct visit){true, frame_pointer};
    return !last.is_made || (trials->frame_pointer_matters && last.frame_pointer != frame_pointer);
}

/* Old calls leave return addresses behind. The chain from one of those either breaks, or runs into
 * the function's real caller, which then takes its place. */
static bool confirm(struct fg_registers *caller, enum fg_evidence evidence, uintptr_t function,
                    struct trials *trials)
{
    struct fg_registers frame = *caller;
    struct fg_frame_rules rules = {0};
    for (int steps = 0; evidence != FG_NEVER && trials->steps_left-- > 0; steps++) {
        if (evidence == FG_SURELY && steps >= CONVINCING_FRAMES)
            return true;
        if (evidence == FG_PERHAPS && !pass_through(trials, &frame))
            return false;
        const enum outcome outcome = step(&frame, &rules);
        trials->frame_pointer_matters |= rules.top.base != FG_STACK_POINTER;
        if (outcome != STEPPED)
            return outcome == OUTERMOST;
        if (evidence == FG_PERHAPS && rules.function != function &&
            fg_has_called(frame.next_instruction, function) == FG_SURELY) {
            *caller = frame;
            /* Only the stack pointer is sure: the old calls' saved registers are stale. */
            caller->known &= UINT32_C(1) << FG_STACK_POINTER;
            return true;
        }
    }
    return false;
}

/* The kernel tells only two registers of a blocked thread, and some frames need a third. */
static enum outcome search(struct fg_registers *frame, const struct fg_frame_rules *rules)
{
    if (!fg_register_is_known(frame, FG_STACK_POINTER))
        return LOST;
    const size_t frame_size = fg_least_frame_size(rules);
    uintptr_t start = frame->values[FG_STACK_POINTER] + (frame_size > 16 ? frame_size - 16 : 0);
#if defined(__aarch64__)
    if (rules->registers[FG_FRAME_POINTER].kind == FG_RULE_SAVED)
        start = frame->values[FG_STACK_POINTER]; /* Its record lies below its variables. */
#endif
    start += -start % STACK_ALIGNMENT;

    static struct trials trials;
    trials = (struct trials){.start = start, .steps_left = MOST_TRIAL_STEPS};
    uintptr_t return_address;
    for (uintptr_t record = start; record < start + SEARCHED_STACK_BYTES && trials.steps_left > 0 &&
                                   read_stack(record + 8, &return_address);
         record += STACK_ALIGNMENT) {
        if (!fg_follows_call(return_address & ADDRESS_BITS))
            continue;
        struct fg_registers caller = *frame;
        const enum fg_evidence evidence = suppose_record(record, rules, &caller);
        if (confirm(&caller, evidence, rules->function, &trials)) {
            *frame = caller;
            return STEPPED;
        }
    }
    return LOST;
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
                        fg_object_at(place_of(&frame), &extent);
         steps++) {
        if (!fg_object_is_shim(&extent.object))
            trace->addresses[trace->depth++] = place_of(&frame);
        const enum outcome outcome = step(&frame, &rules);
        if ((outcome == LACKS_REGISTER ? search(&frame, &rules) : outcome) != STEPPED)
            return;
    }
}
