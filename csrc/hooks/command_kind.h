/* Classifies a command that is about to run unguarded, to tell whether it could be the job's main
 * program. It looks at the arguments and at any shell script. Safe in a vfork child. */
#pragma once

/* If several apply, the last one wins. */
enum fg_command_kind {
    FG_COMMAND_TOOL,
    FG_COMMAND_PYTHON,
    FG_COMMAND_LAUNCHER
};

enum fg_command_kind fg_command_kind(const char *program, char *const *arguments);
