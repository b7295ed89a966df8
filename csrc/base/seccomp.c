#include "base/seccomp.h"

#include <linux/netlink.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "base/text.h"

#define EVERY_CALL ((1u << FG_OPTIONAL_CALL_COUNT) - 1)

/* Filters can be added but never removed, so their number identifies them. */
static int64_t probed_filters;
static unsigned allowed_calls;

struct status {
    int64_t filters;
    bool has_pinned_memory;
};

static struct status read_status(void)
{
    char file[4096];
    if (!fg_read_file("/proc/thread-self/status", file, sizeof file))
        fg_read_file("/proc/self/status", file, sizeof file);
    const int64_t count = fg_labelled_number(file, "\nSeccomp_filters:"); /* from Linux 5.9 */
    return (struct status){count >= 0 ? count : fg_labelled_number(file, "\nSeccomp:") > 0,
                           fg_labelled_number(file, "\nVmPin:") > 0};
}

/* Only the filter's reaction matters, so most of the arguments are invalid. */
static void make_calls(unsigned calls)
{
    if (calls & 1u << FG_CALL_CLONE3)
        syscall(SYS_clone3, NULL, 0);
    if (calls & 1u << FG_CALL_CLOSE_RANGE)
        syscall(SYS_close_range, 1, 0, 0);
    if (calls & 1u << FG_CALL_UNSHARE)
        syscall(SYS_unshare, CLONE_FILES);
    if (calls & 1u << FG_CALL_TIMERS) {
        syscall(SYS_timer_create, 0, NULL, NULL);
        syscall(SYS_timer_settime, -1, 0, NULL, NULL);
        syscall(SYS_timer_delete, -1);
    }
    if (calls & 1u << FG_CALL_NETLINK) {
        syscall(SYS_socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
        syscall(SYS_sendto, -1, NULL, 0, 0, NULL, 0);
        syscall(SYS_recvfrom, -1, NULL, 0, MSG_DONTWAIT, NULL, NULL);
    }
    if (calls & 1u << FG_CALL_EXECVE)
        syscall(SYS_execve, "", (char *[]){NULL}, (char *[]){NULL});
}

/* Also true if the clone fails: the usual filter is a container's, which never kills. */
static bool child_survives(unsigned calls)
{
    const pid_t child = (pid_t)syscall(SYS_clone, 0, 0, 0, 0, 0);
    if (child == 0) {
        /* No core dump. A limit of 1 also stops one to a pipe, but may be above the hard limit. */
        if (syscall(SYS_prlimit64, 0, RLIMIT_CORE, &(struct rlimit){1, 1}, NULL) != 0)
            syscall(SYS_prlimit64, 0, RLIMIT_CORE, &(struct rlimit){0, 0}, NULL);
        make_calls(calls);
        syscall(SYS_exit_group, 0);
    }
    const int status = fg_wait_for_clone(child);
    return !WIFSIGNALED(status);
}

void fg_seccomp_probe(void)
{
    const struct status status = read_status();
    if (status.filters == probed_filters)
        return;
    /* Do not probe while memory is pinned: the clone could corrupt it, as a fork can. */
    unsigned allowed = status.has_pinned_memory || child_survives(EVERY_CALL) ? EVERY_CALL : 0;
    for (unsigned call = 1; allowed != EVERY_CALL && call <= EVERY_CALL; call <<= 1)
        allowed |= child_survives(call) ? call : 0;
    allowed_calls = allowed;
    probed_filters = status.filters;
}

bool fg_seccomp_allows(enum fg_optional_call call)
{
    const int64_t filters = read_status().filters;
    return !filters || (filters == probed_filters && allowed_calls & 1u << call);
}
