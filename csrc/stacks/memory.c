#include "stacks/memory.h"

uintptr_t fg_word_at(uintptr_t address, bool stable)
{
    uintptr_t word;
    return fg_load(&word, address, sizeof word, stable) ? word : 0;
}

int32_t fg_int_at(uintptr_t address, bool stable)
{
    int32_t number;
    return fg_load(&number, address, sizeof number, stable) ? number : 0;
}

uint8_t fg_next_byte(struct fg_byte_reader *reader)
{
    if (reader->at - reader->buffered_from >= reader->buffered) {
        const size_t left = reader->at < reader->end ? reader->end - reader->at : 0;
        reader->buffered_from = reader->at;
        reader->buffered = left < sizeof reader->buffer ? left : sizeof reader->buffer;
        reader->has_failed |=
            !left || !fg_load(reader->buffer, reader->at, reader->buffered, reader->stable);
    }
    return reader->has_failed ? 0 : reader->buffer[reader->at++ - reader->buffered_from];
}
