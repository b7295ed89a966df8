#include "output/trusted_paths.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/text.h"

#define MAX_GROUPS 256

/* Whether our new files get this owner there. NFS, for one, maps root to another uid. */
static __attribute__((noinline)) bool is_our_uid_in(const char *directory, uid_t owner)
{
    char name[64];
    FG_FORMAT(name, ".probe-%016lx", (uint64_t)fg_now_microseconds() << 22 ^ (uint64_t)fg_tid());
    const int parent = fg_open(directory, O_PATH);
    if (parent < 0)
        return false;
    const int fd =
        (int)syscall(SYS_openat, parent, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    struct stat status;
    const bool is_ours = fd >= 0 && fg_fstat(fd, &status) && status.st_uid == owner;
    if (fd >= 0) {
        fg_close(fd);
        syscall(SYS_unlinkat, parent, name, 0);
    }
    fg_close(parent);
    return is_ours;
}

bool fg_is_foreign(uid_t owner, const char *directory)
{
    return owner != 0 && owner != (uid_t)syscall(SYS_geteuid) && !is_our_uid_in(directory, owner);
}

/* Not inlined: the list of groups is large, and a fork may be called on a small stack. */
static __attribute__((noinline)) bool belongs_to_our_group(const struct stat *entry,
                                                           const struct stat *parent)
{
    const bool is_inherited = (parent->st_mode & S_ISGID) && entry->st_gid == parent->st_gid;
    if (!S_ISDIR(entry->st_mode) || (entry->st_mode & S_IWOTH) || is_inherited || !entry->st_gid)
        return false;
    gid_t groups[MAX_GROUPS];
    const long count = syscall(SYS_getgroups, MAX_GROUPS, groups);
    for (long i = 0; i < count; i++) {
        if (groups[i] == entry->st_gid)
            return true;
    }
    return count < 0 || entry->st_gid == (gid_t)syscall(SYS_getegid);
}

static bool is_mount_point(const struct stat *entry, const struct stat *parent)
{
    return S_ISDIR(entry->st_mode) && entry->st_dev != parent->st_dev;
}

/* fg_is_foreign, for the directory whose path ends at the slash. */
static bool is_other_user_in_parent(char *slash, const char *path, uid_t owner)
{
    *slash = '\0';
    const bool is_foreign = fg_is_foreign(owner, slash == path ? "/" : path);
    *slash = '/';
    return is_foreign;
}

bool fg_is_untrusted(char *directory)
{
    struct stat grandparent = {0}, parent = {0}, entry;
    if (directory[0] != '/')
        return false;
    for (char *slash = directory, *end; *slash; slash = end) {
        for (end = slash + 1; *end && *end != '/';)
            end++;
        const char separator = *end;
        *end = '\0';
        bool exists =
            syscall(SYS_newfstatat, AT_FDCWD, directory, &entry, AT_SYMLINK_NOFOLLOW) == 0;
        const bool is_planted = exists && (parent.st_mode & S_IWOTH) &&
                                entry.st_uid != parent.st_uid && !is_mount_point(&entry, &parent) &&
                                is_other_user_in_parent(slash, directory, entry.st_uid) &&
                                !belongs_to_our_group(&entry, &parent);
        exists = exists && (!S_ISLNK(entry.st_mode) || fg_stat(directory, &entry));
        *end = separator;
        if (is_planted || !exists)
            return is_planted;
        grandparent = parent;
        parent = entry;
    }
    return (parent.st_mode & S_IWOTH) && !is_mount_point(&parent, &grandparent) &&
           fg_is_foreign(parent.st_uid, directory);
}
