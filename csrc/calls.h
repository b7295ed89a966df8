/* Reads just enough of the subject's machine code to check a return address. Hold the lock. */
#pragma once

#include "frame_rules.h"

bool fg_follows_call(uintptr_t return_address);

/* As fg_follows_call, but false also if that call is known to lead somewhere else. */
bool fg_may_have_called(uintptr_t return_address, uintptr_t function);

/* At least this much of the stack belongs to a function that is past its prologue. */
size_t fg_least_frame_size(const struct fg_frame_rules *rules);
