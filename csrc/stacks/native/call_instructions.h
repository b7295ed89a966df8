/* Decodes enough of the target's code to check a return address. The caller holds the lock. */
#pragma once

#include "stacks/native/eh_frame.h"

bool fg_follows_call(uintptr_t return_address);

#if defined(__aarch64__)
/* Whether the address is inside a PLT entry or another linker stub. */
bool fg_is_in_stub(uintptr_t address);
#endif

enum fg_call_match {
    FG_CALL_NO,
    FG_CALL_MAYBE, /* an indirect call, whose target is unknown */
    FG_CALL_YES,
};

/* Whether the call before a return address leads to the function. */
enum fg_call_match fg_match_call(uintptr_t return_address, uintptr_t function);

/* A lower bound on the function's frame size once its prologue has run. */
size_t fg_min_frame_size(const struct fg_frame_rules *rules);
