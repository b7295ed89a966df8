/* Reads just enough of the subject's machine code to check a return address. Hold the lock. */
#pragma once

#include "stacks/native/eh_frame.h"

bool fg_follows_call(uintptr_t return_address);

#if defined(__aarch64__)
/* Whether this is inside an entry of the linkage table, or another stub of the linker's. */
bool fg_is_in_stub(uintptr_t address);
#endif

enum fg_evidence {
    FG_NEVER,
    FG_PERHAPS, /* The call went through a register. */
    FG_SURELY,
};

/* Whether the call before a return address leads to the function. */
enum fg_evidence fg_has_called(uintptr_t return_address, uintptr_t function);

/* At least this much of the stack belongs to a function that is past its prologue. */
size_t fg_least_frame_size(const struct fg_frame_rules *rules);
