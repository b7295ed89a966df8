#include "stacks/python/traceback.h"

#include <string.h>

#include "base/settings.h"
#include "stacks/python/authorship.h"

#define MAX_FOLDED_LINES 24
/* Room for one line apart from its file name, and for the last line. An escape takes four bytes. */
#define SPARE_ROOM (4 * FG_NAME_SIZE + 128)

static char buffer[16 * 1024];
static struct fg_frame frame;

static void add_frame(struct fg_text *text)
{
    fg_text_add(text, "File \"");
    fg_text_printable(text, frame.file);
    fg_text_format(text, "\", line %d, in ", frame.line);
    fg_text_printable(text, frame.function);
    fg_text_add(text, "\n");
}

static bool is_same_package(struct fg_authorship one, struct fg_authorship other)
{
    return one.package_length && one.package_length == other.package_length &&
           strncmp(one.package, other.package, one.package_length) == 0;
}

const char *fg_traceback(const struct fg_blame *blame)
{
    const bool folds = !fg_settings_unfold_stacks();
    const char *option = fg_settings.is_preloaded ? "-v" : "verbose=True";
    const char *users_file = blame->where.file;
    const struct fg_authorship users_package = fg_path_authorship(users_file);
    struct fg_text text = FG_TEXT(buffer);
    struct fg_python_walk walk = fg_python_walk(blame->python_thread);
    int64_t lines = 0, run_length = 0, outer = 0;
    size_t run_start = 0;

    while (fg_python_step(&walk, &frame)) {
        const struct fg_authorship authorship = fg_path_authorship(frame.file);
        if (authorship.author == FG_BY_FORKGUARD)
            continue;
        /* The package that holds the user's line is not a library, even if it is installed. */
        const bool is_library = users_file[0] && authorship.author != FG_BY_USER &&
                                !is_same_package(authorship, users_package) &&
                                strcmp(frame.file, users_file) != 0;
        /* The innermost frame makes the call, so it is never folded. */
        run_length = folds && lines && is_library ? run_length + 1 : 0;
        if (run_length > 1 && !outer) {
            text.length = run_start;
            fg_text_format(&text, "[%ld library frames: %s shows them]\n", run_length, option);
        } else if (outer || lines == (folds ? MAX_FOLDED_LINES : FG_MAX_PYTHON_FRAMES) ||
                   fg_text_room(&text) < 4 * strlen(frame.file) + SPARE_ROOM) {
            outer++;
        } else {
            run_start = text.length;
            fg_python_read_position(&walk, &frame);
            add_frame(&text);
            lines++;
        }
    }
    if (outer)
        fg_text_format(&text, "[%ld outer frame%s]\n", outer, outer == 1 ? "" : "s");
    const char *why_missing = lines ? NULL : fg_python_explain_missing_stack();
    if (why_missing) {
        fg_text_printable(&text, why_missing);
        fg_text_add(&text, "\n");
    }
    return buffer;
}
