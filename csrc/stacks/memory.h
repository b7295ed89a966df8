/* Reads words and byte streams from the target process. "stable" is as for fg_load. */
#pragma once

#include "base/peek.h"

/* These two return 0 for an address that cannot be read. */
uintptr_t fg_word_at(uintptr_t address, bool stable);
int32_t fg_int_at(uintptr_t address, bool stable);

/* Set at, end and stable. Reads are buffered, since each may cost a system call. */
struct fg_byte_reader {
    uintptr_t at, end, buffered_from;
    size_t buffered;
    bool stable, has_failed;
    uint8_t buffer[256];
};

/* At the end or on unreadable memory, returns 0 and sets has_failed. */
uint8_t fg_next_byte(struct fg_byte_reader *reader);
