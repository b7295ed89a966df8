#include "verdict/kernel.h"

#include <errno.h>
#include <linux/netlink.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/utsname.h>

#include "base/text.h"

#define SYS_GET_REQUEST ((5 << 10) + 6) /* RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET */
#define COPY_ON_FORK_ATTRIBUTE 93       /* RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK */
#define TAINT_OUT_OF_TREE (1 << 12)

bool fg_kernel_is_at_least(int major, int minor)
{
    struct utsname system;
    if (syscall(SYS_uname, &system) != 0)
        return false;
    const char *rest;
    const int64_t own_major = fg_parse_number(system.release, &rest);
    return own_major != major ? own_major > major
                              : *rest && fg_parse_number(rest + 1, NULL) >= minor;
}

/* Distributions backport copy-on-fork, so the version is not enough. */
static bool ask_kernel(int link)
{

    const struct nlmsghdr request = {
        .nlmsg_len = sizeof request, .nlmsg_type = SYS_GET_REQUEST, .nlmsg_flags = NLM_F_REQUEST};
    struct {
        struct nlmsghdr header;
        _Alignas(4) unsigned char attributes[256];
    } reply;

    /* The kernel answers before sendto returns, so there is nothing to wait for. */
    if (syscall(SYS_sendto, link, &request, sizeof request, 0, NULL, 0) < 0)
        return false;
    const ssize_t size =
        syscall(SYS_recvfrom, link, &reply, sizeof reply, MSG_DONTWAIT, NULL, NULL);
    if (size < (ssize_t)sizeof reply.header || reply.header.nlmsg_type != SYS_GET_REQUEST)
        return false;

    for (size_t at = 0; at + NLA_HDRLEN < (size_t)size - sizeof reply.header;) {
        struct nlattr attribute;
        memcpy(&attribute, reply.attributes + at, sizeof attribute);
        if (attribute.nla_type == COPY_ON_FORK_ATTRIBUTE)
            return reply.attributes[at + NLA_HDRLEN] == 1;
        if (attribute.nla_len < NLA_HDRLEN)
            break;
        at += NLA_ALIGN(attribute.nla_len);
    }
    return false;
}

static enum fg_answer reports_copy_on_fork(void)
{
    const int link = (int)syscall(SYS_socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA);
    if (link < 0) /* EPROTONOSUPPORT means no ib_core. Other errors say nothing of the kernel. */
        return errno == EPROTONOSUPPORT ? FG_NO : FG_CANNOT_TELL;
    const bool is_reported = ask_kernel(link);
    fg_close(link);
    return is_reported ? FG_YES : FG_NO;
}

/* MLNX_OFED replaces ib_core, and from 5.5 to 23.07 reports copy-on-fork on every kernel. */
static bool is_ib_core_in_tree(void)
{
    char taint[32];
    if (fg_exists("/sys/module/ib_core")) /* A built-in module has no taint file. */
        return !fg_read_file("/sys/module/ib_core/taint", taint, sizeof taint) ||
               !strchr(taint, 'O');
    /* A container may hide the modules, but not whether any of them is out of tree. */
    return fg_read_file("/proc/sys/kernel/tainted", taint, sizeof taint) &&
           !(fg_parse_number(taint, NULL) & TAINT_OUT_OF_TREE);
}

struct fg_copy_on_fork fg_kernel_copy_on_fork(void)
{
    static struct fg_copy_on_fork known;
    static bool is_final;
    if (is_final)
        return known;

    /* Linux copies ordinary pages from 5.9 and huge ones from 5.12, and reports it from 5.13. */
    const enum fg_answer report = reports_copy_on_fork();
    const enum fg_answer copies = fg_kernel_is_at_least(5, 12)                ? FG_YES
                                  : report == FG_YES && !is_ib_core_in_tree() ? FG_CANNOT_TELL
                                                                              : report;
    known = (struct fg_copy_on_fork){
        .copies = copies,
        .copies_ordinary_pages = copies != FG_YES && fg_kernel_is_at_least(5, 9),
        .is_reported = report == FG_YES,
    };
    is_final = report != FG_CANNOT_TELL;
    return known;
}
