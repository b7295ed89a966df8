#include "hooks/command_kind.h"

#include <string.h>

#include "base/text.h"
#include "launchers.h"
#include "stacks/source_file.h"

#define MAX_SCRIPT_SIZE (16 * 1024)
#define WORD_ENDS " \t\r\n;&|()`\"'=/"

static void scan_words(const char *text, enum fg_command_kind *kind)
{
    while (*(text += strspn(text, WORD_ENDS))) {
        const bool is_comment = text[0] == '#' && text[1] != '!';
        const size_t length = strcspn(text, is_comment ? "\n" : WORD_ENDS);
        const bool is_directory = text[length] == '/';
        if (!is_directory && fg_is_among(FG_LAUNCHER_COMMANDS, text, length))
            *kind = FG_COMMAND_LAUNCHER;
        else if (!is_directory && fg_starts_with(text, "python") && *kind == FG_COMMAND_TOOL)
            *kind = FG_COMMAND_PYTHON;
        text += length;
    }
}

/* Scans the whole of a shell script, but only the "#!" line of any other script. */
static void scan_script(const char *path, bool is_shell_script, enum fg_command_kind *kind)
{
    const struct fg_source_file script = fg_source_file_read(path, MAX_SCRIPT_SIZE);
    if (script.text && (is_shell_script || fg_starts_with(script.text, "#!"))) {
        char *rest = fg_source_find_line(script.text, 2);
        if (rest)
            rest[-1] = '\0';
        scan_words(script.text, kind);
        if (rest &&
            (is_shell_script || fg_ends_with(script.text, "sh") || strstr(script.text, "sh -")))
            scan_words(rest, kind);
    }
    fg_source_file_free(script);
}

enum fg_command_kind fg_command_kind(const char *program, char *const *arguments)
{
    enum fg_command_kind kind = FG_COMMAND_TOOL;
    scan_words(fg_basename(program), &kind);
    if (kind == FG_COMMAND_TOOL)
        scan_script(program, false, &kind);
    const bool is_shell = fg_ends_with(program, "sh");
    for (char *const *at = arguments && *arguments ? arguments + 1 : NULL; at && *at; at++) {
        if (at == arguments + 1 && (strcmp(*at, "--version") == 0 || strcmp(*at, "--help") == 0))
            return FG_COMMAND_TOOL;
        scan_words(*at, &kind);
        if ((is_shell && at == arguments + 1) || fg_ends_with(*at, ".sh"))
            scan_script(*at, true, &kind);
    }
    return kind;
}
