#include "hooks/command_kind.h"

#include <fcntl.h>
#include <string.h>

#include "base/system.h"
#include "base/text.h"

#define MAX_SCRIPT_SIZE (16 * 1024)
#define WORD_ENDS " \t\r\n;&|()`\"'=/"

static const char launchers[] =
    "mpirun mpiexec mpiexec.hydra orterun prterun srun jsrun aprun torchrun horovodrun deepspeed "
    "torch.distributed.run torch.distributed.launch ";

static void consider_text(const char *text, enum fg_command_kind *kind)
{
    while (*(text += strspn(text, WORD_ENDS))) {
        const bool is_comment = text[0] == '#' && text[1] != '!';
        const size_t length = strcspn(text, is_comment ? "\n" : WORD_ENDS);
        const bool is_directory = text[length] == '/';
        if (!is_directory && fg_is_among(launchers, text, length))
            *kind = FG_COMMAND_LAUNCHER;
        else if (!is_directory && fg_starts_with(text, "python") && *kind == FG_COMMAND_TOOL)
            *kind = FG_COMMAND_PYTHON;
        text += length;
    }
}

/* Returns how far the next line is, or 0 at the end. A long line comes in pieces. */
static size_t read_line(int fd, size_t offset, char *line, size_t size)
{
    const ssize_t length = fg_read_at(fd, line, size - 1, offset);
    line[length > 0 ? length : 0] = '\0';
    const size_t end = strcspn(line, "\n");
    const bool is_whole = line[end] == '\n';
    line[end] = '\0';
    return end + is_whole;
}

static void consider_script(const char *path, bool is_for_shell, enum fg_command_kind *kind)
{
    char line[256];
    struct stat status;
    const int fd = fg_stat(path, &status) && S_ISREG(status.st_mode) ? fg_open(path, O_RDONLY) : -1;
    if (fd < 0)
        return;
    size_t step;
    for (size_t at = 0; at < MAX_SCRIPT_SIZE && (step = read_line(fd, at, line, sizeof line));
         at += step) {
        const bool names_interpreter = at == 0 && fg_starts_with(line, "#!");
        if (!names_interpreter && !is_for_shell) /* Only a shell's words are commands. */
            break;
        is_for_shell |= fg_ends_with(line, "sh") || strstr(line, "sh -");
        consider_text(line, kind);
    }
    fg_close(fd);
}

enum fg_command_kind fg_command_kind(const char *program, char *const *arguments)
{
    enum fg_command_kind kind = FG_COMMAND_TOOL;
    consider_text(fg_basename(program), &kind);
    if (kind == FG_COMMAND_TOOL)
        consider_script(program, false, &kind);
    const bool is_shell = fg_ends_with(program, "sh");
    for (char *const *at = arguments && *arguments ? arguments + 1 : NULL; at && *at; at++) {
        if (at == arguments + 1 && (strcmp(*at, "--version") == 0 || strcmp(*at, "--help") == 0))
            return FG_COMMAND_TOOL;
        consider_text(*at, &kind);
        if ((is_shell && at == arguments + 1) || fg_ends_with(*at, ".sh"))
            consider_script(*at, true, &kind);
    }
    return kind;
}
