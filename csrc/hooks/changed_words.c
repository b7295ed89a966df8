/* For forkguard/_job/workers/libraries/detector.py. In Python this loop takes ten times as long. */
#include <stddef.h>
#include <stdint.h>

#include "base/system.h"

struct fg_watched_word {
    const uintptr_t *address;
    uintptr_t last;
    uintptr_t label;
    uintptr_t dependents; /* How many of the next words may be freed once this one changes. */
};

/* Stores the label of each word that has changed, stops watching it, and returns their number. */
FG_EXPORT int forkguard_changed_words(struct fg_watched_word *words, size_t count,
                                      uintptr_t *labels, int room)
{
    int changed = 0;

    for (struct fg_watched_word *word = words; word < words + count && changed < room; word++) {
        if (!word->address || *word->address == word->last)
            continue;
        labels[changed++] = word->label;
        for (size_t next = 0; next <= word->dependents; next++)
            word[next].address = NULL;
    }
    return changed;
}
