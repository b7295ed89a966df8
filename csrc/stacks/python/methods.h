/* PyMethodDef and its flags, from the stable ABI. */
#pragma once

#include <stdint.h>

struct fg_method {
    uintptr_t name, function;
    int flags;
    uintptr_t docstring;
};

enum {
    FG_METH_VARARGS = 0x1,
    FG_METH_NOARGS = 0x4,
    FG_METH_FASTCALL = 0x80,
    FG_METH_FASTCALL_KEYWORDS = 0x82
};
