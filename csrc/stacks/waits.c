#include "stacks/waits.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/peek.h"
#include "base/procfs.h"

#define EPOLL_PWAIT2_CALL 441 /* on every architecture; old headers lack it */
#define MAX_TIMEOUT_SECONDS (INT64_C(1) << 32)

bool fg_blocked_read(pid_t pid, pid_t thread, struct fg_blocked *blocked)
{
    /* "running", "-1 0xSP 0xPC", or the call's number and six arguments before those two. */
    char line[256];
    fg_read_file(fg_proc_path(pid, thread, "syscall").text, line, sizeof line);
    uintptr_t fields[8];
    size_t count = 0;
    for (const char *at = line; count < FG_COUNT(fields) && (at = strchr(at, 'x'));)
        fields[count++] = fg_parse_hex(at + 1, &at);
    if (count < 2)
        return false;
    *blocked = (struct fg_blocked){.call = fg_parse_number(line, NULL),
                                   .stack_pointer = fields[count - 2],
                                   .next_instruction = fields[count - 1]};
    memcpy(blocked->arguments, fields, (count - 2) * sizeof fields[0]);
    return blocked->stack_pointer != 0;
}

bool fg_blocked_is_poll(const struct fg_blocked *blocked)
{
    const int64_t call = blocked->call;
#ifdef SYS_poll
    if (call == SYS_poll || call == SYS_epoll_wait)
        return true;
#endif
    return call == SYS_ppoll || call == SYS_epoll_pwait || call == EPOLL_PWAIT2_CALL;
}

/* Reads a timespec or a timeval as milliseconds, rounded up. -1 if it is absent or invalid. */
static int64_t milliseconds_at(uintptr_t address, int64_t parts_per_millisecond)
{
    int64_t time[2];
    if (!address || !fg_peek(time, address, sizeof time) || time[0] < 0 ||
        time[0] > MAX_TIMEOUT_SECONDS || time[1] < 0 || time[1] > 1000 * parts_per_millisecond)
        return -1;
    return time[0] * 1000 + (time[1] + parts_per_millisecond - 1) / parts_per_millisecond;
}

static int64_t timespec_ms(uintptr_t timespec)
{
    return milliseconds_at(timespec, 1000000);
}

static int64_t ms_until(uintptr_t timespec, clockid_t clock)
{
    const int64_t deadline = timespec_ms(timespec);
    struct timespec now;
    if (deadline < 0 || syscall(SYS_clock_gettime, clock, &now) != 0)
        return -1;
    const int64_t left = deadline - (now.tv_sec * 1000 + now.tv_nsec / 1000000);
    return left > 0 ? left : 0;
}

static struct fg_wait timed(enum fg_wait_kind kind, int64_t timeout_ms)
{
    return (struct fg_wait){.kind = kind, .timeout_ms = timeout_ms < 0 ? -1 : timeout_ms};
}

static struct fg_wait on_child(pid_t child)
{
    return (struct fg_wait){FG_WAIT_CHILD, child > 0 ? child : 0, -1};
}

static struct fg_wait on_descriptors(uintptr_t count, int64_t timeout_ms)
{
    return timed((int)count ? FG_WAIT_POLL : FG_WAIT_SLEEP, timeout_ms);
}

static struct fg_wait on_clock(const uintptr_t *arguments)
{
    const clockid_t clock = (clockid_t)arguments[0];
    if (clock < 0 || clock == CLOCK_PROCESS_CPUTIME_ID) /* A CPU-time clock may never advance. */
        return timed(FG_WAIT_SLEEP, -1);
    return timed(FG_WAIT_SLEEP, arguments[1] & TIMER_ABSTIME ? ms_until(arguments[2], clock)
                                                             : timespec_ms(arguments[2]));
}

static struct fg_wait on_futex(pid_t pid, const uintptr_t *arguments)
{
    const int operation = (int)arguments[1], command = operation & FUTEX_CMD_MASK;
    /* pthread_join waits on a shared futex that holds the thread's id. Locks hold 0, 1 or 2. */
    const pid_t value = (pid_t)arguments[2];
    struct fg_task joined;
    const bool is_private =
        operation & FUTEX_PRIVATE_FLAG || (value > 2 && fg_task_read(pid, value, &joined));
    const bool is_wall_time = operation & FUTEX_CLOCK_REALTIME || command == FUTEX_LOCK_PI;
    return timed(is_private ? FG_WAIT_LOCK : FG_WAIT_SHARED_LOCK,
                 command == FUTEX_WAIT
                     ? timespec_ms(arguments[3])
                     : ms_until(arguments[3], is_wall_time ? CLOCK_REALTIME : CLOCK_MONOTONIC));
}

struct fg_wait fg_wait_of(pid_t pid, const struct fg_blocked *blocked)
{
    const uintptr_t *arguments = blocked->arguments;
    switch (blocked->call) {
    case -1:
        return FG_NO_WAIT;
    case SYS_wait4:
        return on_child((pid_t)arguments[0]);
    case SYS_waitid:
        return on_child((idtype_t)arguments[0] == P_PID ? (pid_t)arguments[1] : 0);
    case SYS_futex:
        return on_futex(pid, arguments);
    case SYS_nanosleep:
        return timed(FG_WAIT_SLEEP, timespec_ms(arguments[0]));
    case SYS_clock_nanosleep:
        return on_clock(arguments);
#ifdef SYS_poll
    case SYS_poll:
        return on_descriptors(arguments[1], (int)arguments[2]);
    case SYS_select:
        return on_descriptors(arguments[0], milliseconds_at(arguments[4], 1000));
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait:
        return timed(FG_WAIT_POLL, (int)arguments[3]);
    case EPOLL_PWAIT2_CALL:
        return timed(FG_WAIT_POLL, timespec_ms(arguments[3]));
    case SYS_ppoll:
        if (!arguments[1] && !arguments[2]) /* pause() on aarch64 */
            return timed(FG_WAIT_OTHER, -1);
        return on_descriptors(arguments[1], timespec_ms(arguments[2]));
    case SYS_pselect6:
        return on_descriptors(arguments[0], timespec_ms(arguments[4]));
    case SYS_read:
    case SYS_readv:
    case SYS_pread64:
    case SYS_preadv:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_recvmmsg:
        return timed(FG_WAIT_READ, -1);
    case SYS_write:
    case SYS_writev:
    case SYS_pwrite64:
    case SYS_pwritev:
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendmmsg:
        return timed(FG_WAIT_WRITE, -1);
    default:
        return timed(FG_WAIT_OTHER, -1);
    }
}

void fg_wait_write(const struct fg_wait *wait, struct fg_text *json)
{
    static const char names[][12] = {
        [FG_WAIT_CHILD] = "child", [FG_WAIT_LOCK] = "lock",   [FG_WAIT_SHARED_LOCK] = "shared-lock",
        [FG_WAIT_SLEEP] = "sleep", [FG_WAIT_READ] = "read",   [FG_WAIT_WRITE] = "write",
        [FG_WAIT_POLL] = "poll",   [FG_WAIT_OTHER] = "other",
    };
    if (wait->kind == FG_WAIT_NONE) {
        fg_json_null(json, "wait");
        return;
    }
    fg_json_open(json, "wait", '{');
    fg_json_string(json, "kind", names[wait->kind]);
    fg_json_number(json, "pid", wait->pid ? wait->pid : -1);
    fg_json_number(json, "timeout_ms", wait->timeout_ms);
    fg_json_close(json, '}');
}
