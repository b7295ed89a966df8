#include "output/live_directory.h"

#include <errno.h>
#include <fcntl.h>

#include "base/settings.h"
#include "base/text.h"
#include "output/trusted_paths.h"
#include "output/user_directory.h"

static bool make_subdirectory(struct fg_text *path, const char *name)
{
    fg_text_format(path, "/%s", name);
    if (fg_is_untrusted(path->data))
        return false;
    if (syscall(SYS_mkdirat, AT_FDCWD, path->data, 0700) == 0)
        return true;
    /* Another user may have created it since the check. */
    return errno == EEXIST && !fg_is_untrusted(path->data);
}

/* Every Python gets here as it starts, so an existing directory takes one check, not two. */
static bool enter_run_directory(struct fg_text *path)
{
    const size_t out_length = path->length;
    fg_text_format(path, "/.live/%s", fg_settings.run);
    if (fg_exists(path->data))
        return !fg_is_untrusted(path->data);
    path->length = out_length;
    return make_subdirectory(path, ".live") && make_subdirectory(path, fg_settings.run);
}

const char *fg_live_path(const char *name)
{
    static char buffer[FG_PATH_SIZE + 256];
    struct fg_text path = FG_TEXT(buffer);
    fg_user_directory_or_out(&path);
    if (!path.length || !enter_run_directory(&path))
        return NULL;
    fg_text_format(&path, "/%s", name);
    return buffer;
}
