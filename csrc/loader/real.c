#include "loader/real.h"

#include <errno.h>
#include <stdlib.h>

#include "base/text.h"
#include "loader/dynamic.h"

#define AS_NAME(id, symbol) #symbol,
const char fg_wrapped_symbols[][20] = {FG_WRAPPED(AS_NAME)};

static uintptr_t definitions[FG_WRAPPED_COUNT], libc_address;

static bool is_libc(const char *path)
{
    const char *name = fg_basename(path);
    return fg_starts_with(name, "libc.so") || fg_starts_with(name, "libc-2.");
}

bool fg_is_part_of_libc(const char *path)
{
    const char *name = fg_basename(path);
    return is_libc(name) || fg_starts_with(name, "libpthread.so") ||
           fg_starts_with(name, "libutil.so");
}

static void take_missing_from(const struct fg_object *object)
{
    struct fg_dynamic dynamic;
    if (!fg_dynamic_read(object, true, &dynamic))
        return;
    for (int function = 0; function < FG_WRAPPED_COUNT; function++) {
        if (!definitions[function])
            definitions[function] = fg_dynamic_lookup(&dynamic, fg_wrapped_symbols[function]);
    }
}

bool fg_real_resolve(void)
{
    bool is_preloaded = false;
    for (struct fg_object object = {0}; !libc_address && fg_object_next(&object, true);) {
        /* As RTLD_NEXT does: another preloaded library may wrap the same function. */
        if (is_preloaded)
            take_missing_from(&object);
        is_preloaded |= fg_object_is_shim(&object);
        if (is_libc((const char *)object.name))
            libc_address = object.dynamic;
    }
    /* Under install() our wrappers replace libc's definitions, so they call libc directly. */
    for (struct fg_object object = {0}; !is_preloaded && fg_object_next(&object, true);) {
        if (fg_is_part_of_libc((const char *)object.name))
            take_missing_from(&object);
    }
    return is_preloaded;
}

FG_RUN_BY_CHILD void *fg_real(enum fg_wrapped function)
{
    if (definitions[function])
        return (void *)definitions[function];

    /* An old libutil comes after libc, and may be loaded and unloaded at any time. */
    char path[512];
    for (struct fg_object object = {0}; fg_object_next(&object, false);) {
        if (!fg_peek_string(path, object.name, sizeof path) || !fg_is_part_of_libc(path))
            continue;
        const uintptr_t address = fg_object_lookup(&object, fg_wrapped_symbols[function], false);
        if (address)
            return (void *)address;
    }
    return NULL;
}

int fg_real_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    typeof(&sigaction) real = fg_real(FG_REAL_SIGACTION);
    if (!real)
        errno = ENOSYS;
    return real ? real(number, action, old) : -1;
}

void fg_abort_without_handler(void)
{
    const struct sigaction by_default = {.sa_handler = SIG_DFL};
    fg_real_sigaction(SIGABRT, &by_default, NULL);
    abort();
}

uintptr_t fg_real_libc_address(void)
{
    return libc_address;
}
