#include "base/own_command.h"

#include <string.h>

#include "base/system.h"
#include "base/text.h"

static const char *next_word(const char *word)
{
    return word + strlen(word) + 1;
}

static bool is_own_script(const char *name)
{
    return fg_is_among("forkguard forkguard-run forkguard-start.py forkguard-task-prolog ", name,
                       strlen(name));
}

bool fg_is_own_command(void)
{
    /* The extra byte stays 0, so the list always ends with an empty word. */
    static char words[FG_PATH_SIZE + 1];
    if (!fg_read_file("/proc/self/cmdline", words, sizeof words - 1))
        return false;
    const char *interpreter = fg_basename(words), *script = next_word(words);
    if (strcmp(interpreter, "forkguard") == 0)
        return true;
    if (!fg_starts_with(interpreter, "python"))
        return strcmp(interpreter, "sh") == 0 && is_own_script(fg_basename(script));
    while (script[0] == '-') /* Skip Python's options, including -m. */
        script = next_word(script);
    return is_own_script(fg_basename(script));
}
