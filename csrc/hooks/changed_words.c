/* For forkguard/_job/workers/libraries/detector.py. In Python this loop takes ten times as long. */
#include <stddef.h>
#include <stdint.h>

#include "system.h"

struct fg_watched_word {
    const uintptr_t *address;
    uintptr_t last;
    uintptr_t label;
};

/* Stores the label of each word that has changed since the last call, and returns their number. */
FG_EXPORT size_t forkguard_changed_words(struct fg_watched_word *words, size_t count,
                                         uintptr_t *labels)
{
    size_t changed = 0;

    for (struct fg_watched_word *word = words; word < words + count; word++) {
        if (*word->address != word->last) {
            word->last = *word->address;
            labels[changed++] = word->label;
        }
    }
    return changed;
}
