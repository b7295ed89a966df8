#include "live.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "settings.h"
#include "strangers.h"
#include "text.h"
#include "user_directory.h"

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

const char *fg_live_path(const char *name)
{
    static char buffer[FG_PATH_SIZE + 256];
    struct fg_text path = FG_TEXT(buffer);
    fg_user_directory_or_out(&path);
    if (!path.length || !descend(&path, ".live") || !descend(&path, fg_settings.run))
        return NULL;
    fg_text_add(&path, "/");
    fg_text_add(&path, name);
    return buffer;
}
