#include "verdict/dontfork.h"

#include <sys/mman.h>

#include "base/lock.h"
#include "loader/dynamic.h"
#include "verdict/devices.h"
#include "verdict/smaps.h"

static struct range {
    uintptr_t start, end;
    enum fg_dontfork_caller caller;
} ranges[512];
static size_t range_count;
static unsigned overflowed; /* callers whose marks did not fit in the list, and so never expire */
static pid_t marked_in;     /* A child inherits the list, but none of the pages. */

static unsigned first_caller, all_callers;
static int (*real_madvise)(void *start, size_t size, int advice);

static void add_range(struct range range)
{
    if (range_count < FG_COUNT(ranges))
        ranges[range_count++] = range;
    else
        overflowed |= range.caller;
}

static void remove_range(uintptr_t start, uintptr_t end)
{
    for (size_t i = range_count; i-- > 0;) {
        const struct range old = ranges[i];
        if (old.end <= start || old.start >= end)
            continue;
        ranges[i] = ranges[--range_count];
        if (old.start < start)
            add_range((struct range){old.start, start, old.caller});
        if (old.end > end)
            add_range((struct range){end, old.end, old.caller});
    }
}

static void note_mark(uintptr_t start, uintptr_t end, bool is_cxi)
{
    const enum fg_dontfork_caller caller = is_cxi ? FG_CALLER_LIBCXI : fg_dontfork_caller_now();
    if (marked_in != fg_pid()) {
        marked_in = fg_pid();
        range_count = overflowed = 0;
    }
    add_range((struct range){start, end, caller});
    if (!is_cxi) {
        first_caller = first_caller ? first_caller : caller;
        all_callers |= caller;
    }
}

static int advise(void *address, size_t size, int advice, bool is_cxi)
{
    const int result = real_madvise(address, size, advice);
    /* If MADV_DOFORK fails, the memory was already unmapped, so the mark is gone too. */
    if (advice == MADV_DOFORK || (advice == MADV_DONTFORK && result == 0)) {
        const uintptr_t start = (uintptr_t)address;
        FG_SCOPED const struct fg_held held = fg_lock();
        if (advice == MADV_DONTFORK)
            note_mark(start, start + size, is_cxi);
        else if (marked_in == fg_pid())
            remove_range(start, start + size);
    }
    return result;
}

static int madvise_for_verbs(void *address, size_t size, int advice)
{
    return advise(address, size, advice, false);
}

static int madvise_for_cxi(void *address, size_t size, int advice)
{
    return advise(address, size, advice, true);
}

static uintptr_t wrapper_for(enum fg_library library)
{
    return (uintptr_t)(library == FG_LIBCXI ? madvise_for_cxi : madvise_for_verbs);
}

static bool has_open_device(void)
{
    struct fg_devices devices;
    fg_devices_read(&devices);
    return devices.any_open != FG_NO;
}

void fg_dontfork_hook(struct fg_fabric_copy *copy, bool predates_install)
{
    if (copy->library == FG_LIBFABRIC)
        return;
    const uintptr_t slot = fg_object_import_slot(&copy->extent.object, "madvise");
    real_madvise = real_madvise ?: (void *)fg_lookup("madvise", true);
    if (slot && real_madvise)
        fg_object_overwrite(&copy->extent.object, slot, wrapper_for(copy->library));
    copy->madvise_slot = predates_install && has_open_device() ? 0 : slot;
}

static bool is_watched(enum fg_library library)
{
    for (const struct fg_fabric_copy *copy = NULL; (copy = fg_fabric_next(library, copy));) {
        uintptr_t bound; /* Another library's memory hooks may have overwritten the slot. */
        if (!copy->madvise_slot || !fg_peek(&bound, copy->madvise_slot, sizeof bound) ||
            bound != wrapper_for(library))
            return false;
    }
    return fg_fabric_is_loaded(library);
}

struct fg_marks fg_dontfork_read(void)
{
    struct fg_marks marks = {.ever = all_callers,
                             .first = first_caller,
                             .is_verbs_watched = is_watched(FG_LIBIBVERBS),
                             .is_cxi_watched = is_watched(FG_LIBCXI)};
    if (marked_in && marked_in == fg_pid()) {
        marks.current = overflowed;
        for (size_t i = 0; i < range_count; i++)
            marks.current |= ranges[i].caller;
    }
    return marks;
}

bool fg_dontfork_covers(uintptr_t address, pid_t parent)
{
    for (size_t i = 0; i < range_count; i++) {
        if (address >= ranges[i].start && address < ranges[i].end)
            return true;
    }
    return address && fg_smaps_find_marks(parent, address, 0).any == FG_YES;
}
