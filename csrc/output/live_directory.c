#include "output/live_directory.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/settings.h"
#include "base/text.h"
#include "output/trusted_paths.h"
#include "output/user_directory.h"

static bool descend(struct fg_text *path, const char *name)
{
    fg_text_add(path, "/");
    fg_text_add(path, name);
    if (fg_is_strangers(path->data))
        return false;
    if (syscall(SYS_mkdirat, AT_FDCWD, path->data, 0700) == 0)
        return true;
    /* A stranger may have been quicker than we. */
    return errno == EEXIST && !fg_is_strangers(path->data);
}

/* Every Python asks as it starts, so a directory that exists is checked only once. */
static bool enter_run_directory(struct fg_text *path)
{
    const size_t out_length = path->length;
    struct stat status;
    fg_text_add(path, "/.live/");
    fg_text_add(path, fg_settings.run);
    if (fg_stat(path->data, &status))
        return !fg_is_strangers(path->data);
    path->length = out_length;
    return descend(path, ".live") && descend(path, fg_settings.run);
}

const char *fg_live_path(const char *name)
{
    static char buffer[FG_PATH_SIZE + 256];
    struct fg_text path = FG_TEXT(buffer);
    fg_user_directory_or_out(&path);
    if (!path.length || !enter_run_directory(&path))
        return NULL;
    fg_text_add(&path, "/");
    fg_text_add(&path, name);
    return buffer;
}
