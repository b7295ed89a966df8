/* What the shim knows about each version of CPython.
 *
 * To support a new one, add its rows here, and its parameters of fork_exec if they have changed.
 * tests/stacks/test_python_layout.py prints the correct value of each offset that is wrong.
 * scripts/setup and the tests take their list of versions from this table. The fork server has its
 * own checks, in forkguard/_job/workers/base/cpython.py. */
#include "stacks/python/versions.h"

#include "base/system.h"

/* Oldest first. A row marked "headers only" has no interpreter that scripts/setup can install. */
/* clang-format off */
static const struct fg_python_layout layouts[] = {
/*                              object  thread          frame                              code                          str */
    { 6, false, FG_LINES_LNOTAB,    16, 152,  24,  -1,   24,  32,  48, 120,   0,   0,    0,  96, 104,  32,  36, 112,   0,  48, 72, 2},
    { 7, false, FG_LINES_LNOTAB,    16, 176,  24,  -1,   24,  32,  48, 104,   0,   0,    0,  96, 104,  32,  36, 112,   0,  48, 72, 2},
    { 8, false, FG_LINES_LNOTAB,    16, 176,  24,  -1,   24,  32,  48, 104,   0,   0,    0, 104, 112,  36,  40, 120,   0,  48, 72, 2},
    { 9, false, FG_LINES_LNOTAB,    16, 176,  24,  -1,   24,  32,  48, 104,   0,   0,    0, 104, 112,  36,  40, 120,   0,  48, 72, 2},
    {10, false, FG_LINES_RANGES,    16, 176,  24,  -1,   24,  32,  48,  96,   0,   0,    0, 104, 112,  36,  40, 120,   0,  48, 72, 2},
    {11, false, FG_LINES_LOCATIONS, 16, 152,  56,   8,   48,  32,   8,  56,  69,   0,    0, 112, 120,  48,  72, 136, 184,  48, 72, 2},
    {12, false, FG_LINES_LOCATIONS, 16, 136,  56,   0,    8,   0,  24,  56,  70,   0,    0, 112, 120,  48,  68, 136, 192,  40, 56, 2},
    {13, false, FG_LINES_LOCATIONS, 16, 152,  72,  -1,    8,   0,  24,  56,  70,   0,    0, 112, 120,  48,  68, 136, 200,  40, 56, 2},
    {13, true,  FG_LINES_LOCATIONS, 32, 152,  72,  -1,    8,   0,  24,  56,  70,   0,    0, 128, 136,  64,  84, 152, 216,  56, 72, 2},
    {14, false, FG_LINES_LOCATIONS, 16, 152,  72,  -1,    8,   0,  24,  56,  74,   0,    0, 112, 120,  48,  68, 136, 208,  40, 56, 2},
    {14, true,  FG_LINES_LOCATIONS, 32, 152,  72,  -1,    8,   0,  24,  56,  78,  72,  224, 128, 136,  64,  84, 152, 232,  56, 72, 8},
    {15, false, FG_LINES_LOCATIONS, 16, 176,  72,  -1,    8,   0,  24,  56,  74,   0,    0, 112, 120,  48,  68, 136, 208,  40, 56, 2},
    {15, true,  FG_LINES_LOCATIONS, 32, 176,  72,  -1,    8,   0,  24,  56,  78,  72,  224, 128, 136,  64,  84, 152, 232,  56, 72, 8}, /* headers only */
};
/* clang-format on */

const struct fg_python_layout *fg_python_layout_of(int minor, bool free_threaded)
{
    for (size_t i = 0; i < FG_COUNT(layouts); i++) {
        if (layouts[i].minor == minor && layouts[i].free_threaded == free_threaded)
            return &layouts[i];
    }
    return NULL;
}

int fg_python_newest_minor(void)
{
    return layouts[FG_COUNT(layouts) - 1].minor;
}

const char *fg_python_fork_exec_parameters(int minor)
{
#define COMMON                                                                                     \
    "args,executable_list,close_fds,pass_fds,cwd,env,p2cread,p2cwrite,c2pread,c2pwrite,errread,"   \
    "errwrite,errpipe_read,errpipe_write,restore_signals,call_setsid,"
    if (minor >= 14)
        return COMMON "pgid_to_set,gid,extra_groups,uid,child_umask,preexec_fn";
    if (minor >= 11)
        return COMMON "pgid_to_set,gid,extra_groups,uid,child_umask,preexec_fn,allow_vfork";
    if (minor >= 9)
        return COMMON "gid,extra_groups,uid,child_umask,preexec_fn";
    return COMMON "preexec_fn";
}
