/* Reads the target process's str and dict objects without the GIL. "stable" is as for fg_load. */
#pragma once

#include "base/text.h"
#include "stacks/memory.h"
#include "stacks/python/interpreter.h"

bool fg_python_has_type(uintptr_t object, uintptr_t type, bool stable);

/* Appends a str as UTF-8. Returns false if the object is not a str. */
bool fg_python_add_string(struct fg_text *text, uintptr_t string, bool stable);

/* Looks up a name, such as __file__, among the first entries of a module's globals; 0 if absent. */
uintptr_t fg_python_global(uintptr_t globals, const char *name);
