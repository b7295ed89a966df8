/* Whether a command that is about to run unguarded may be the job itself, judged by its words and
 * by those of its shell script. Writes no memory but the stack. */
#pragma once

/* A command that is several of these is the last of them. */
enum fg_command_kind {
    FG_COMMAND_TOOL,
    FG_COMMAND_PYTHON,
    FG_COMMAND_LAUNCHER
};

enum fg_command_kind fg_command_kind(const char *program, char *const *arguments);
