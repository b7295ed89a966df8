/* Reads from the subject's .eh_frame how to get from a frame to its caller's. Hold the lock.
 *
 * libgcc's unwinder reads memory directly, so it serves only the calling thread. */
#pragma once

#include "stacks/native/registers.h"

enum fg_rule_kind {
    FG_RULE_UNCHANGED,
    FG_RULE_UNDEFINED,
    FG_RULE_UNREADABLE, /* in a form that we do not follow */
    FG_RULE_VALUE,      /* base + offset */
    FG_RULE_SAVED,      /* the word at base + offset */
};

/* As a rule's base: the stack pointer before the call, which DWARF calls the CFA. */
#define FG_FRAME_TOP 0xff

struct fg_rule {
    uint8_t kind, base;
    int32_t offset;
};

struct fg_frame_rules {
    uintptr_t function, function_size;
    bool is_signal_frame;
    struct fg_rule top, registers[FG_REGISTER_COUNT];
};

bool fg_frame_rules_at(uintptr_t address, struct fg_frame_rules *rules);

/* The FDE of the last function that starts at or before the address, or 0. */
uintptr_t fg_frame_description_near(uintptr_t address, bool stable, uintptr_t *function);
