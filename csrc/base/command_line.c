#include "base/command_line.h"

#include <string.h>

#include "base/system.h"
#include "base/text.h"

static const char *first_word(void)
{
    /* The extra byte stays 0, so the list always ends with an empty word. */
    static char words[FG_PATH_SIZE + 1];
    if (!words[0])
        fg_read_file("/proc/self/cmdline", words, sizeof words - 1);
    return words;
}

static const char *next_word(const char *word)
{
    return *word ? word + strlen(word) + 1 : word;
}

const char *fg_python_script(void)
{
    if (!fg_starts_with(fg_basename(first_word()), "python"))
        return "";
    const char *word = next_word(first_word());
    for (; word[0] == '-'; word = next_word(word)) {
        const char *option =
            word[1] == '-' ? NULL : strpbrk(word, "cmWX"); /* These take a value. */
        if (!word[1] || (option && *option == 'c'))
            return "";
        if (option && !option[1])
            word = next_word(word);
        if (option && *option == 'm')
            return option[1] ? option + 1 : word;
    }
    return fg_basename(word);
}

static bool is_own_script(const char *name)
{
    return fg_is_among("forkguard forkguard-run forkguard-start.py forkguard-task-prolog ", name,
                       strlen(name));
}

bool fg_is_own_command(void)
{
    const char *program = fg_basename(first_word());
    return strcmp(program, "forkguard") == 0 || is_own_script(fg_python_script()) ||
           (strcmp(program, "sh") == 0 && is_own_script(fg_basename(next_word(first_word()))));
}

bool fg_is_shell(void)
{
    const char *program = fg_basename(first_word());
    return fg_is_among("sh bash dash zsh ksh csh tcsh ", program, strlen(program));
}
