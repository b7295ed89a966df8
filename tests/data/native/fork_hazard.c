/* Ground truth for fork() in a process that holds registered memory.
 *
 *   cc -O2 -Wall -o fork_hazard fork_hazard.c -libverbs
 *   fork_hazard MEMORY CHILD
 *
 * Registers a buffer full of 'A', forks, lets the parent overwrite it with 'B', then RDMA-writes
 * it over a loopback queue pair. If 'A' arrives, the device and the parent no longer share a page.
 *
 * MEMORY  anon      private anonymous 4 KiB pages
 *         thp       one transparent huge page
 *         hugetlb   one private MAP_HUGETLB page (needs vm.nr_hugepages >= 4)
 *         hugepart  the first 16 KiB of such a page
 *         heap      a small malloc() block, which shares its page with other blocks
 * CHILD   none      control: no fork
 *         alive     stays alive until the transfer is over and touches nothing
 *         exec      execs at once; the parent writes after the exec
 *         exec-late execs, but the parent writes first
 *         touch     reads the registered buffer, then stays alive
 *         neighbour reads an unregistered block on the same page (heap only), then stays alive
 *         spawn     posix_spawn() instead of fork()
 *
 * Environment: OBSERVE=1 also prints what the process can see of itself at each stage;
 * READ_ONLY_MR=1 registers the buffer without write access.
 *
 * Prints one line of key=value pairs. Exit status: 0 harmless, 1 hazard seen, 2 could not run.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define HUGE_PAGE (2ul << 20)
#define IS(a, b) (strcmp(a, b) == 0)
#define MUST(x)                                                                                    \
    do {                                                                                           \
        if (!(x)) {                                                                                \
            fprintf(stderr, "failed: %s (%m)\n", #x);                                              \
            exit(2);                                                                               \
        }                                                                                          \
    } while (0)

static double now_us(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

/* What an observer inside the process can see without calling libibverbs. */

static long count_entries(const char *path, const char *link_prefix)
{
    DIR *dir = opendir(path);
    long count = 0;
    if (!dir)
        return -1;
    for (struct dirent *entry; (entry = readdir(dir));) {
        char target[256] = "";
        if (readlinkat(dirfd(dir), entry->d_name, target, sizeof target - 1) > 0)
            count += strncmp(target, link_prefix, strlen(link_prefix)) == 0;
    }
    closedir(dir);
    return count;
}

/* Sums the numbers after `key`; given `flag`, counts the `key` lines that contain it instead. */
static long scan(const char *path, const char *key, const char *flag)
{
    FILE *file = fopen(path, "r");
    char line[512];
    long total = 0;
    MUST(file);
    while (fgets(line, sizeof line, file))
        if (strncmp(line, key, strlen(key)) == 0)
            total += flag ? strstr(line, flag) != NULL : atol(line + strlen(key));
    fclose(file);
    return total;
}

static long devices(void)
{
    return count_entries("/sys/class/infiniband", "");
}
static long uverbs_fds(void)
{
    return count_entries("/proc/self/fd", "/dev/infiniband/uverbs");
}
static long vmpin_kb(void)
{
    return scan("/proc/self/status", "VmPin:", NULL);
}
static long hugetlb_kb(void)
{
    return scan("/proc/self/status", "HugetlbPages:", NULL);
}
static long dc_vmas(void)
{
    return scan("/proc/self/smaps", "VmFlags:", " dc");
}

/* The kernel's copy-on-fork attribute, or -1 if it does not report one. */
static long copy_on_fork(void)
{
    struct {
        struct nlmsghdr header;
        char body[1024];
    } message = {{.nlmsg_len = NLMSG_HDRLEN,
                  .nlmsg_flags = NLM_F_REQUEST,
                  .nlmsg_type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET)},
                 {0}};
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA);
    long size = -1;
    if (fd < 0)
        return -1;
    if (send(fd, &message, NLMSG_HDRLEN, 0) > 0)
        size = recv(fd, &message, sizeof message, 0) - NLMSG_HDRLEN;
    close(fd);
    for (long at = 0; message.header.nlmsg_type != NLMSG_ERROR && at + NLA_HDRLEN < size;) {
        struct nlattr attr;
        memcpy(&attr, message.body + at, sizeof attr);
        if (attr.nla_type == RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK)
            return message.body[at + NLA_HDRLEN];
        if (attr.nla_len < NLA_HDRLEN)
            break;
        at += NLA_ALIGN(attr.nla_len);
    }
    return -1;
}

/* With OBSERVE set, prints each signal and its mean cost. */
static void observe(const char *stage)
{
    static const struct {
        const char *name;
        long (*read)(void);
    } signals[] = {{"devices", devices},   {"uverbs_fds", uverbs_fds},
                   {"vmpin_kb", vmpin_kb}, {"hugetlb_kb", hugetlb_kb},
                   {"dc_vmas", dc_vmas},   {"copy_on_fork", copy_on_fork}};
    if (!getenv("OBSERVE"))
        return;
    dprintf(1, "%-12s", stage);
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        long value = signals[i].read();
        double start = now_us();
        for (int round = 0; round < 20; round++)
            signals[i].read();
        dprintf(1, " %s=%ld(%.0fus)", signals[i].name, value, (now_us() - start) / 20);
    }
    dprintf(1, "\n");
}

/* A reliable queue pair connected to itself. */
static struct ibv_qp *loopback(struct ibv_pd *pd, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr init = {
        .send_cq = cq,
        .recv_cq = cq,
        .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1}};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    MUST(qp);
    struct ibv_qp_attr attr = {
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qp->qp_num,
        .timeout = 18,
        .retry_cnt = 7,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}}};
    MUST(!ibv_query_gid(pd->context, 1, attr.ah_attr.grh.sgid_index, &attr.ah_attr.grh.dgid));
    attr.qp_state = IBV_QPS_INIT;
    MUST(!ibv_modify_qp(qp, &attr,
                        IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    MUST(!ibv_modify_qp(qp, &attr,
                        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                            IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    MUST(!ibv_modify_qp(qp, &attr,
                        IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                            IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
    return qp;
}

/* RDMA-writes `from` into `to`; returns how many of the bytes that arrived equal `wanted`. */
static size_t transfer(struct ibv_qp *qp, struct ibv_mr *from, struct ibv_mr *to, size_t size,
                       char wanted)
{
    struct ibv_sge sge = {.addr = (uintptr_t)from->addr, .length = size, .lkey = from->lkey};
    struct ibv_send_wr *bad, request = {.sg_list = &sge,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_RDMA_WRITE,
                                        .send_flags = IBV_SEND_SIGNALED,
                                        .wr.rdma = {(uintptr_t)to->addr, to->rkey}};
    struct ibv_wc done;
    size_t matching = 0;
    int polled;
    memset(to->addr, 0, size);
    MUST(!ibv_post_send(qp, &request, &bad));
    for (double end = now_us() + 10e6; !(polled = ibv_poll_cq(qp->send_cq, 1, &done));)
        MUST(now_us() < end);
    MUST(polled == 1 && done.status == IBV_WC_SUCCESS);
    for (size_t i = 0; i < size; i++)
        matching += ((char *)to->addr)[i] == wanted;
    return matching;
}

static char *map(size_t size, int flags)
{
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
    MUST(memory != MAP_FAILED);
    return memory;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: fork_hazard anon|thp|hugetlb|hugepart|heap"
              " none|alive|exec|exec-late|touch|neighbour|spawn\n",
              stderr);
        return 2;
    }
    const char *memory = argv[1], *child = argv[2];
    int execs = IS(child, "exec") || IS(child, "exec-late");
    int reads = IS(child, "touch") || (IS(child, "neighbour") && IS(memory, "heap"));
    MUST(execs || reads || IS(child, "none") || IS(child, "alive") || IS(child, "spawn"));

    size_t size = 16384, registered = size;
    char *buffer = NULL, *neighbour = NULL, byte;
    if (IS(memory, "anon")) {
        buffer = map(size, MAP_PRIVATE);
    } else if (IS(memory, "hugetlb")) {
        buffer = map(registered = HUGE_PAGE, MAP_PRIVATE | MAP_HUGETLB);
    } else if (IS(memory, "hugepart")) {
        buffer = map(HUGE_PAGE, MAP_PRIVATE | MAP_HUGETLB);
    } else if (IS(memory, "thp")) {
        buffer = map(2 * HUGE_PAGE, MAP_PRIVATE);
        buffer += -(uintptr_t)buffer % HUGE_PAGE;
        MUST(!madvise(buffer, registered = HUGE_PAGE, MADV_HUGEPAGE));
        *(volatile char *)buffer = 'A';
        MUST(scan("/proc/self/smaps", "AnonHugePages:", NULL) >= 2048);
    } else if (IS(memory, "heap")) {
        registered = size = 256;
        do {
            MUST((neighbour = calloc(1, size)) && (buffer = malloc(size)));
        } while ((uintptr_t)neighbour / 4096 != (uintptr_t)buffer / 4096);
    }
    MUST(buffer);
    memset(buffer, 'A', registered);

    observe("start");
    struct ibv_device **list = ibv_get_device_list(NULL);
    MUST(list && list[0]);
    struct ibv_context *context = ibv_open_device(list[0]);
    MUST(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 2, NULL, NULL, 0);
    MUST(pd && cq);
    struct ibv_qp *qp = loopback(pd, cq);
    observe("opened");
    /* The destination is shared memory, so that fork() can only affect the source. */
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    struct ibv_mr *to = ibv_reg_mr(pd, map(size, MAP_SHARED), size, access);
    MUST(to);
    struct ibv_mr *from = ibv_reg_mr(pd, buffer, registered, getenv("READ_ONLY_MR") ? 0 : access);
    if (!from) {
        printf("memory=%s child=%s ibv_reg_mr=%s\n", memory, child, strerrorname_np(errno));
        return 1;
    }
    MUST(transfer(qp, from, to, size, 'A') == size);
    observe("registered");

    /* `ready` reaches end of file once the child has done its part; closing `release` ends it. */
    int ready[2], release[2], status = 0;
    pid_t pid = 0;
    MUST(!pipe2(ready, O_CLOEXEC) && !pipe2(release, O_CLOEXEC));
    if (IS(child, "spawn")) {
        MUST(!posix_spawn(&pid, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ));
    } else if (!IS(child, "none") && (pid = fork()) == 0) {
        close(release[1]);
        if (reads)
            (void)*(volatile char *)(IS(child, "touch") ? buffer : neighbour);
        if (!IS(child, "exec")) {
            if (!IS(memory, "heap")) /* observing allocates, and the heap may have a hole */
                observe("child");
            close(ready[1]);
            if (read(release[0], &byte, 1) < 0)
                _exit(2);
        }
        if (execs)
            execl("/bin/true", "true", (char *)NULL);
        _exit(execs ? 127 : 0);
    }
    MUST(pid >= 0);
    close(ready[1]);
    MUST(read(ready[0], &byte, 1) == 0);

    memset(buffer, 'B', registered);
    const char *data = transfer(qp, from, to, size, 'B') == size   ? "fresh"
                       : transfer(qp, from, to, size, 'A') == size ? "STALE"
                                                                   : "MIXED";
    close(release[1]);
    MUST(!pid || waitpid(pid, &status, 0) == pid);
    MUST(WIFSIGNALED(status) || WEXITSTATUS(status) == 0);
    int fresh_later = transfer(qp, from, to, size, 'B') == size;
    MUST(!ibv_dereg_mr(from) && !ibv_dereg_mr(to));
    observe("deregistered");

    static const char *const states[] = {[IBV_FORK_DISABLED] = "DISABLED",
                                         [IBV_FORK_ENABLED] = "ENABLED",
                                         [IBV_FORK_UNNEEDED] = "UNNEEDED"};
    printf("memory=%s child=%s fork_status=%s data=%s after_child_exit=%s child_end=%s\n", memory,
           child, states[ibv_is_fork_initialized()], data, fresh_later ? "fresh" : "STALE",
           WIFSIGNALED(status) ? sigabbrev_np(WTERMSIG(status)) : "ok");
    return !IS(data, "fresh") || !fresh_later || status;
}
