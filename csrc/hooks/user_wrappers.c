/* Wrappers for setuid and its relatives, so that a process keeps recording as another user. */
#include <errno.h>

#include "base/process.h"
#include "base/settings.h"
#include "hooks/lifecycle.h"
#include "loader/real.h"
#include "output/sites.h"
#include "output/user_directory.h"

#define UNCHANGED ((uid_t) - 1)

/* Each of these functions takes up to three ids, and ignores the rest. */
static int change_user(enum fg_wrapped function, uid_t wanted, uid_t first, uid_t second,
                       uid_t third)
{
    fg_start();
    int (*real)(uid_t, uid_t, uid_t) = fg_real(function);
    const uid_t before = (uid_t)syscall(SYS_geteuid);
    if (!fg_settings.is_enabled || wanted == UNCHANGED || wanted == before)
        return real(first, second, third);

    const int caller_errno = errno;
    fg_process_ending(); /* Finish the current record file, which the new user cannot write. */
    if (before == 0)
        fg_user_directory_write_marker(wanted);
    const int result = real(first, second, third);
    const int final_errno = result == 0 ? caller_errno : errno;
    if (before == 0)
        fg_user_directory_make(wanted, result == 0);
    /* A forked child begins a new file anyway, and a vfork child must not write our memory. */
    if (result == 0 && fg_process.pid == fg_pid()) {
        FG_SCOPED const struct fg_held held = fg_enter();
        fg_sites_move_to_new_file();
    }
    errno = final_errno;
    return result;
}

FG_EXPORT int setuid(uid_t user)
{
    return change_user(FG_REAL_SETUID, user, user, UNCHANGED, UNCHANGED);
}

FG_EXPORT int seteuid(uid_t user)
{
    return change_user(FG_REAL_SETEUID, user, user, UNCHANGED, UNCHANGED);
}

FG_EXPORT int setreuid(uid_t real, uid_t effective)
{
    return change_user(FG_REAL_SETREUID, effective, real, effective, UNCHANGED);
}

FG_EXPORT int setresuid(uid_t real, uid_t effective, uid_t saved)
{
    return change_user(FG_REAL_SETRESUID, effective, real, effective, saved);
}
