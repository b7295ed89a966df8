#include "stalls/sockets.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>

#include "base/procfs.h"
#include "base/seccomp.h"

#define BUCKETS 8192
#define LISTENING_OR_ENDED (1 << 10 | 1 << 6) /* TCP_LISTEN and TCP_TIME_WAIT */

/* The part of struct tcp_info that Linux 4.2 added, and that older headers lack. */
#define TRAFFIC_OFFSET 120
struct traffic {
    uint64_t bytes_acked, bytes_received;
    uint32_t segments_out, segments_in;
};

static struct table {
    size_t count;
    struct entry {
        uint32_t inode; /* 0 in a free bucket */
        uint32_t segments;
        uint64_t bytes;
    } buckets[BUCKETS];
} *now, *before;

static struct entry *bucket_of(struct table *table, uint32_t inode)
{
    size_t bucket = inode % BUCKETS;
    while (table->buckets[bucket].inode && table->buckets[bucket].inode != inode)
        bucket = (bucket + 1) % BUCKETS;
    return &table->buckets[bucket];
}

/* Reads the link only: a stat of the file could go to a file server. */
static bool add_if_socket(int fd, void *process)
{
    static const char prefix[] = "socket:[";
    char target[32];
    fg_read_link(fg_proc_fd_path(*(const pid_t *)process, fd).text, target, sizeof target);
    if (fg_starts_with(target, prefix)) {
        const uint32_t inode = (uint32_t)fg_parse_number(target + sizeof prefix - 1, NULL);
        bucket_of(now, inode)->inode = inode;
        now->count++;
    }
    return now->count < BUCKETS / 2;
}

static int64_t moved_by(const struct nlmsghdr *message)
{
    const struct inet_diag_msg *socket = NLMSG_DATA(message);
    struct entry *entry = bucket_of(now, socket->idiag_inode);
    const char *at = (const char *)(socket + 1), *end = (const char *)message + message->nlmsg_len;
    for (const struct nlattr *attribute; entry->inode && at + NLA_HDRLEN <= end;
         at += NLA_ALIGN(attribute->nla_len ?: NLA_HDRLEN)) {
        attribute = (const struct nlattr *)at;
        struct traffic traffic;
        if (attribute->nla_type != INET_DIAG_INFO ||
            attribute->nla_len < NLA_HDRLEN + TRAFFIC_OFFSET + sizeof traffic)
            continue;
        memcpy(&traffic, at + NLA_HDRLEN + TRAFFIC_OFFSET, sizeof traffic);
        entry->bytes = traffic.bytes_acked + traffic.bytes_received;
        entry->segments = traffic.segments_out + traffic.segments_in;
        const struct entry *old = bucket_of(before, entry->inode);
        const uint64_t bytes = entry->bytes - old->bytes,
                       segments = entry->segments - old->segments;
        return bytes >= segments * FG_SMALLEST_DATA_PIECE ? (int64_t)bytes : 0;
    }
    return 0;
}

static int64_t moved_in_family(int fd, uint8_t family)
{
    static _Alignas(8) char reply[32 * 1024];
    const struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 wanted;
    } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
                 {family, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1),
                  .idiag_states = ~(uint32_t)LISTENING_OR_ENDED}};
    int64_t moved = 0;
    if (syscall(SYS_sendto, fd, &request, sizeof request, 0, NULL, 0) < 0)
        return 0;
    for (ssize_t left;
         (left = syscall(SYS_recvfrom, fd, reply, sizeof reply, MSG_DONTWAIT, NULL, NULL)) > 0;) {
        for (const struct nlmsghdr *message = (const struct nlmsghdr *)reply;
             NLMSG_OK(message, left); message = NLMSG_NEXT(message, left)) {
            if (message->nlmsg_type != SOCK_DIAG_BY_FAMILY)
                return moved;
            moved += moved_by(message);
        }
    }
    return moved;
}

int64_t fg_sockets_moved_bytes(const pid_t *processes, size_t count)
{
    struct table *reused = before ?: fg_map(sizeof *before);
    before = now ?: fg_map(sizeof *now);
    now = reused;
    if (!now || !before)
        return 0;
    if (now->count)
        memset(now, 0, sizeof *now);
    for (size_t i = 0; i < count && now->count < BUCKETS / 2; i++)
        fg_each_numbered_entry(fg_proc_path(processes[i], 0, "fd").text, add_if_socket,
                               (void *)&processes[i]);
    const int fd =
        now->count && fg_seccomp_allows(FG_CALL_NETLINK)
            ? (int)syscall(SYS_socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)
            : -1;
    if (fd < 0)
        return 0;
    const int64_t moved = moved_in_family(fd, AF_INET) + moved_in_family(fd, AF_INET6);
    fg_close(fd);
    return moved;
}
