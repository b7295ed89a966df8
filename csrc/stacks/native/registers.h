/* A thread's registers, by their DWARF numbers. "known" has a bit for each that has a value. */
#pragma once

#include "base/system.h"

#if defined(__x86_64__)
#define FG_FRAME_POINTER 6
#define FG_STACK_POINTER 7
#define FG_RETURN_ADDRESS 16
#define FG_REGISTER_COUNT 17
#else
#define FG_FRAME_POINTER 29
#define FG_RETURN_ADDRESS 30
#define FG_STACK_POINTER 31
#define FG_REGISTER_COUNT 32
#endif

struct fg_registers {
    uintptr_t values[FG_REGISTER_COUNT];
    uint32_t known;
    uintptr_t next_instruction;
    bool is_in_call; /* next_instruction is a return address */
};

static inline bool fg_register_is_known(const struct fg_registers *registers, uint64_t number)
{
    return number < FG_REGISTER_COUNT && registers->known >> number & 1;
}

static inline void fg_register_set(struct fg_registers *registers, unsigned number, uintptr_t value)
{
    registers->values[number] = value;
    registers->known |= UINT32_C(1) << number;
}

static inline struct fg_registers fg_registers_at(uintptr_t stack_pointer,
                                                  uintptr_t next_instruction)
{
    struct fg_registers registers = {.next_instruction = next_instruction};
    fg_register_set(&registers, FG_STACK_POINTER, stack_pointer);
    return registers;
}
