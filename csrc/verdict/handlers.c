#include "verdict/handlers.h"

#include <string.h>

#include "loader/real.h"
#include "verdict/libc_handlers.h"

#define MAX_LISTED 128

static struct fg_fabric_handler fabric_handlers[FG_MAX_FABRIC_HANDLERS];
static fg_handler_set armed;
static bool has_untracked, missed_early_ones;
static const struct fg_registration *own_handlers FG_WRITTEN_AT_FORK(2);
static bool (*should_run_handler)(int index) FG_WRITTEN_AT_FORK(2);

/* The fork handlers of all libraries, as the record file lists them. */
static struct listed {
    struct fg_registration registration;
    bool is_fabric;
    char owner[63];
} listed[MAX_LISTED];
static size_t listed_count;

void fg_handlers_start(const struct fg_registration *own, bool (*should_run)(int index))
{
    own_handlers = own;
    should_run_handler = should_run;
    int (*register_atfork)(fg_handler, fg_handler, fg_handler, void *) =
        fg_real(FG_REAL_REGISTER_ATFORK);
    if (register_atfork)
        register_atfork(own->prepare, own->parent, own->child, NULL);
}

static void run_prepare(int index)
{
    struct fg_fabric_handler *handler = &fabric_handlers[index];
    if (!should_run_handler(index))
        return;
    handler->registration.prepare();
    if (!handler->has_returned)
        handler->has_returned = true;
}

/* clang-format off */
#define EACH_INDEX(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) \
                      X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define DEFINE_TRAMPOLINE(index) static void trampoline_##index(void) { run_prepare(index); }
#define NAME_TRAMPOLINE(index) trampoline_##index,
EACH_INDEX(DEFINE_TRAMPOLINE)
static const fg_handler trampolines[FG_MAX_FABRIC_HANDLERS] = {EACH_INDEX(NAME_TRAMPOLINE)};
/* clang-format on */

static bool is_same(const struct fg_registration *one, const struct fg_registration *other)
{
    return memcmp(one, other, sizeof *one) == 0;
}

static const struct listed *find_listed(const struct fg_registration *registration)
{
    for (size_t i = 0; i < listed_count; i++) {
        if (is_same(&listed[i].registration, registration))
            return &listed[i];
    }
    return NULL;
}

static void list(const struct fg_registration *registration, const char *owner, bool is_fabric)
{
    if (listed_count == MAX_LISTED || find_listed(registration))
        return;
    listed[listed_count] = (struct listed){.registration = *registration, .is_fabric = is_fabric};
    fg_copy(listed[listed_count].owner, sizeof listed[0].owner, owner);
    listed_count++;
}

static fg_handler track(const struct fg_registration *registration, const struct fg_object *owner,
                        bool is_adopted)
{
    int free_index = -1;
    for (int index = FG_MAX_FABRIC_HANDLERS - 1; index >= 0; index--) {
        if (!(armed & 1u << index))
            free_index = index;
        else if (is_same(&fabric_handlers[index].registration, registration))
            return trampolines[index]; /* Some releases register theirs again for every fabric. */
    }
    if (free_index < 0) {
        has_untracked = true;
        return registration->prepare;
    }
    fabric_handlers[free_index] = (struct fg_fabric_handler){
        .registration = *registration,
        .release = fg_libfabric_release(owner, true),
        .is_adopted = is_adopted,
        .variables_at_start = fg_fork_safe_variables() & FG_VARIABLES_OF_LIBFABRIC,
    };
    armed |= (fg_handler_set)(1u << free_index);
    if (!is_adopted)
        fg_fabric_note_armed(owner);
    return trampolines[free_index];
}

static fg_handler add(const struct fg_registration *registration, bool is_adopted)
{
    const fg_handler any = registration->prepare  ? registration->prepare
                           : registration->parent ? registration->parent
                                                  : registration->child;
    struct fg_extent owner;
    if (!fg_object_at((uintptr_t)any, &owner)) {
        list(registration, "", false);
        return registration->prepare;
    }
    if (fg_object_is_shim(&owner.object))
        return registration->prepare;

    const bool is_fabric = fg_is_libfabric_code(&owner.object);
    list(registration, fg_object_name(&owner.object), is_fabric);
    return is_fabric && registration->prepare ? track(registration, &owner.object, is_adopted)
                                              : registration->prepare;
}

fg_handler fg_handlers_add(const struct fg_registration *registration)
{
    return add(registration, false);
}

void fg_handlers_remove(void *library)
{
    for (int index = 0; armed >> index; index++) {
        if (fabric_handlers[index].registration.library == library)
            armed &= (fg_handler_set) ~(1u << index);
    }
    for (size_t i = listed_count; i-- > 0;) {
        if (listed[i].registration.library == library)
            listed[i] = listed[--listed_count];
    }
}

static void adopt_one(const struct fg_registration *registration, fg_handler *slot, void *context)
{
    fg_handler_set *present = context;
    fg_handler prepare = registration->prepare;
    for (int index = 0; index < FG_MAX_FABRIC_HANDLERS; index++) {
        if (prepare == trampolines[index]) {
            *present |= (fg_handler_set)(1u << index);
            return;
        }
    }
    /* Every fork gets here, and finding a handler's owner takes dozens of system calls. */
    const struct listed *known = find_listed(registration);
    if (known && (!prepare || (known->owner[0] && !known->is_fabric)))
        return;

    const fg_handler_set before = armed;
    const fg_handler replacement = add(registration, true);
    *present |= armed & ~before;
    /* libc may be moving its table for another thread; then the next review tries again. */
    if (replacement != prepare)
        __atomic_compare_exchange_n(slot, &prepare, replacement, false, __ATOMIC_SEQ_CST,
                                    __ATOMIC_RELAXED);
}

void fg_handlers_adopt(void)
{
    fg_handler_set present = 0;
    if (!fg_libc_each_handler(own_handlers, adopt_one, &present)) {
        missed_early_ones = fg_fabric_load_origin(FG_LIBFABRIC)->predates_install;
        return;
    }
    missed_early_ones = false;
    for (int index = 0; index < FG_MAX_FABRIC_HANDLERS; index++) {
        if ((armed & ~present & 1u << index) && fabric_handlers[index].is_adopted)
            fg_handlers_remove(fabric_handlers[index].registration.library);
    }
}

fg_handler_set fg_handlers_armed(void)
{
    return armed;
}

struct fg_fabric_handler *fg_fabric_handler(int index)
{
    return &fabric_handlers[index];
}

bool fg_handlers_are_all_known(void)
{
    return !has_untracked && !(missed_early_ones && fg_fabric_is_loaded(FG_LIBFABRIC));
}

void fg_handlers_write(struct fg_text *json)
{
    fg_json_open(json, "handlers", '[');
    for (const struct listed *entry = listed; entry < listed + listed_count; entry++) {
        fg_json_open(json, NULL, '{');
        fg_json_string(json, "owner", entry->owner);
        fg_json_bool(json, "fabric", entry->is_fabric);
        fg_json_bool(json, "prepare", entry->registration.prepare);
        fg_json_bool(json, "parent", entry->registration.parent);
        fg_json_bool(json, "child", entry->registration.child);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}
