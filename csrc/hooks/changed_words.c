/* For forkguard/_job/workers/libraries/detector.py. In Python this loop takes ten times as long. */
#include <stddef.h>
#include <stdint.h>

#include "base/system.h"

/* Records lie end to end, and those of one object are adjacent. */
struct watched_range {
    uintptr_t object_number;
    const uintptr_t *address;
    uintptr_t length;
    uintptr_t copy[];
};

/* Stores the number of each object that differs from its copy, and returns how many there are.
 * `length` counts the words of all records. The caller holds the GIL. */
FG_EXPORT size_t forkguard_changed_words(const uintptr_t *records, size_t length, size_t *numbers)
{
    size_t changed = 0;

    for (const uintptr_t *next = records; next < records + length;) {
        const struct watched_range *range = (const struct watched_range *)next;

        next = range->copy + range->length;
        /* Once an object has changed, its later ranges may have been freed. */
        if (changed > 0 && numbers[changed - 1] == range->object_number)
            continue;
        for (size_t word = 0; word < range->length; word++) {
            if (range->address[word] != range->copy[word]) {
                numbers[changed++] = range->object_number;
                break;
            }
        }
    }
    return changed;
}
