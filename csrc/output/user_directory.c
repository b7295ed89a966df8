#include "output/user_directory.h"

#include <fcntl.h>

#include "base/settings.h"
#include "output/records.h"

/* forkguard/records/runs/user_directories.py builds the same path. */
static void add_path(struct fg_text *path, uid_t user)
{
    fg_text_add(path, "/tmp/forkguard-");
    fg_records_add_run(path);
    fg_text_format(path, "-%u", user);
}

static bool is_directory_of(const char *path, uid_t user)
{
    struct stat status;
    return syscall(SYS_newfstatat, AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
           S_ISDIR(status.st_mode) && status.st_uid == user;
}

static bool find_marker(uid_t user, struct fg_text *path)
{
    const bool has_directory = fg_records_directory(path);
    fg_records_begin_host_name(path);
    fg_text_format(path, "user%u.moved", user);
    return has_directory && fg_text_room(path);
}

void fg_user_directory_write_marker(uid_t user)
{
    char marker[1024];
    struct fg_text path = FG_TEXT(marker);
    if (find_marker(user, &path))
        fg_create_empty_file(marker);
}

void fg_user_directory_make(uid_t user, bool has_changed)
{
    char buffer[1024];
    struct fg_text path = FG_TEXT(buffer);
    add_path(&path, user);
    if (has_changed) {
        syscall(SYS_mkdirat, AT_FDCWD, buffer, 0700);
    } else if (!is_directory_of(buffer, user)) {
        path = FG_TEXT(buffer);
        if (find_marker(user, &path))
            syscall(SYS_unlinkat, AT_FDCWD, buffer, 0);
    }
}

void fg_user_directory_or_out(struct fg_text *path)
{
    const uid_t user = (uid_t)syscall(SYS_geteuid);
    if (user != 0 && fg_settings.out[0]) {
        add_path(path, user);
        if (is_directory_of(path->data, user))
            return;
        path->length = 0;
    }
    fg_text_add(path, fg_settings.out);
}
