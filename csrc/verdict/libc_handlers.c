#include "verdict/libc_handlers.h"

#include "loader/real.h"

#define MAX_HANDLERS 4096

/* From glibc 2.28: an array of registrations, each followed by a serial number from 2.36. */
struct array_header {
    size_t used, allocated;
    uintptr_t entries;
};

/* Before that: a linked list. */
struct list_node {
    uintptr_t next;
    struct fg_registration registration;
};

static struct {
    const struct fg_registration *own; /* NULL until the search */
    uintptr_t address;                 /* of the array's header, or of the list's head */
    size_t stride;                     /* 0 for a list */
} table;

static bool is_ours(const struct fg_registration *registration)
{
    return registration->prepare == table.own->prepare &&
           registration->parent == table.own->parent && registration->child == table.own->child;
}

static bool is_plausible(const struct array_header *header)
{
    return header->used >= 1 && header->used <= header->allocated &&
           header->allocated <= MAX_HANDLERS && header->entries > 0xffff &&
           header->entries % 8 == 0;
}

/* The size of an entry if this array holds ours, else 0. */
static size_t stride_of(const struct array_header *header)
{
    struct {
        struct fg_registration registration;
        uintptr_t following;
    } entry;

    for (size_t stride = sizeof entry; stride >= sizeof entry.registration; stride -= 8) {
        for (size_t i = 0; i < header->used; i++) {
            if (!fg_peek(&entry, header->entries + i * stride, sizeof entry))
                break;
            /* What follows is a small serial number, or the next entry's pointer or NULL. */
            const bool has_serial = entry.following >= 1 && entry.following < 0x100000;
            if (is_ours(&entry.registration) && has_serial == (stride == sizeof entry))
                return stride;
        }
    }
    return 0;
}

/* How many nodes come before ours, or -1. */
static int distance_to_ours(uintptr_t first)
{
    struct list_node node = {.next = first};
    for (int distance = 0; distance < 256 && node.next > 0xffff && node.next % 8 == 0; distance++) {
        if (!fg_peek(&node, node.next, sizeof node))
            break;
        if (is_ours(&node.registration))
            return distance;
    }
    return -1;
}

static void search(void)
{
    struct fg_extent libc;
    if (!fg_object_at(fg_real_libc_address(), &libc))
        return;
    const uintptr_t first = (libc.data_start + 7) & ~(uintptr_t)7;

    for (uintptr_t at = first; at + sizeof(struct array_header) <= libc.data_end; at += 8) {
        const struct array_header header = *(const volatile struct array_header *)at;
        if (is_plausible(&header) && (table.stride = stride_of(&header))) {
            table.address = at;
            return;
        }
    }
    /* Links of newer nodes lead to ours too. The list's head is the pointer furthest from it. */
    int furthest = -1;
    for (uintptr_t at = first; at + 8 <= libc.data_end; at += 8) {
        const int distance = distance_to_ours(*(const volatile uintptr_t *)at);
        if (distance > furthest) {
            furthest = distance;
            table.address = at;
        }
    }
}

bool fg_libc_each_handler(const struct fg_registration *own, fg_handler_visitor visit,
                          void *context)
{
    if (own && !table.own) {
        table.own = own;
        search();
    }
    if (!table.address)
        return false;

    if (table.stride) {
        const volatile struct array_header *header = (const struct array_header *)table.address;
        struct fg_registration registration;
        for (size_t i = 0; i < header->used; i++) {
            const uintptr_t entry = header->entries + i * table.stride;
            if (!fg_peek(&registration, entry, sizeof registration))
                return false;
            if (!is_ours(&registration))
                visit(&registration, (fg_handler *)entry, context);
        }
        return true;
    }

    struct list_node node = {.next = *(const volatile uintptr_t *)table.address};
    for (int seen = 0; node.next && seen < MAX_HANDLERS; seen++) {
        const uintptr_t entry = node.next + offsetof(struct list_node, registration);
        if (!fg_peek(&node, node.next, sizeof node))
            return false;
        if (!is_ours(&node.registration))
            visit(&node.registration, (fg_handler *)entry, context);
    }
    return true;
}
