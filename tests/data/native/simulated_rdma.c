/* Fakes of a kernel and of RDMA libraries, one for each -D. Their madvise calls are real. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#define PAGE ((uintptr_t)sysconf(_SC_PAGESIZE))

static inline int is(const char *name, const char *value)
{
    return getenv(name) && strcmp(getenv(name), value) == 0;
}

/* A real mark: the child really lacks these pages. */
static inline int advise(void *start, size_t size, int advice)
{
    const uintptr_t first = (uintptr_t)start & -PAGE;
    const uintptr_t end = ((uintptr_t)start + size + PAGE - 1) & -PAGE;
    return madvise((void *)first, end - first, advice);
}

#ifdef KERNEL
/* Preloaded. SIM_RELEASE is the kernel's release, SIM_HUGE_KIB its HugetlbPages, and SIM_NETLINK
 * its answer about copy-on-fork: "yes", "silent" (no attribute), "absent" (no ib_core) or "denied".
 */
long sim_pinned_kib;

static long raw(long number, long a, long b, long c, long d, long e, long f)
{
    static long (*real)(long, ...);
    if (!real)
        real = dlsym(RTLD_NEXT, "syscall");
    return real(number, a, b, c, d, e, f);
}

int uname(struct utsname *system)
{
    const int result = raw(SYS_uname, (long)system, 0, 0, 0, 0, 0);
    if (getenv("SIM_RELEASE"))
        snprintf(system->release, sizeof system->release, "%s", getenv("SIM_RELEASE"));
    return result;
}

/* One end of a socket pair, with the answer already waiting in it. */
int socket(int family, int type, int protocol)
{
    if (family != AF_NETLINK || protocol != NETLINK_RDMA)
        return raw(SYS_socket, family, type, protocol, 0, 0, 0);
    if (is("SIM_NETLINK", "denied"))
        return errno = EPERM, -1;
    int ends[2];
    if (is("SIM_NETLINK", "absent") || socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, ends))
        return errno = EPROTONOSUPPORT, -1;
    struct {
        struct nlmsghdr header;
        struct {
            struct nlattr head;
            uint8_t value[4];
        } attributes[2];
    } reply = {{.nlmsg_type = (5 << 10) + 6}, {{{5, 66}, {1}}, {{5, 93}, {1}}}};
    reply.header.nlmsg_len = sizeof reply - (is("SIM_NETLINK", "yes") ? 0 : 8);
    send(ends[1], &reply, reply.header.nlmsg_len, 0);
    return ends[0];
}

static int edited_status(void)
{
    char text[8192];
    const int real = raw(SYS_openat, AT_FDCWD, (long)"/proc/self/status", O_RDONLY, 0, 0, 0);
    const ssize_t size = real < 0 ? -1 : read(real, text, sizeof text - 1);
    close(real);
    if (size < 0)
        return -1;
    text[size] = '\0';
    const int copy = raw(SYS_memfd_create, (long)"status", 1, 0, 0, 0, 0);
    for (char *rest, *line = strtok_r(text, "\n", &rest); line; line = strtok_r(0, "\n", &rest)) {
        if (strncmp(line, "VmPin:", 6) == 0)
            dprintf(copy, "VmPin:\t%8ld kB\n", sim_pinned_kib);
        else if (strncmp(line, "HugetlbPages:", 13) == 0)
            dprintf(copy, "HugetlbPages:\t%8s kB\n", getenv("SIM_HUGE_KIB") ?: "0");
        else
            dprintf(copy, "%s\n", line);
    }
    lseek(copy, 0, SEEK_SET);
    return copy;
}

long syscall(long number, ...)
{
    long word[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++)
        word[i] = va_arg(list, long);
    va_end(list);
    if (number == SYS_uname)
        return uname((void *)word[0]);
    if (number == SYS_socket)
        return socket(word[0], word[1], word[2]);
    if (number == SYS_openat && strcmp((char *)word[1], "/proc/self/status") == 0)
        return edited_status();
    return raw(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}
#endif

#define FUNCTION(library, name) ((long (*)())dlsym(dlopen(library, RTLD_NOW), name))
#define IBV(name) FUNCTION("libibverbs.so.1", "ibv_" name)

static inline long pages_kib(size_t size)
{
    return (size + PAGE - 1) / PAGE * PAGE / 1024;
}

#ifdef VERBS
/* libibverbs from rdma-core 40 to 50: fork support marks pages whatever the kernel says. */
static int has_fork_support;

long ibv_fork_init(void)
{
    if (has_fork_support)
        return 0;
    void *trial = aligned_alloc(PAGE, PAGE);
    advise(trial, PAGE, MADV_DONTFORK);
    advise(trial, PAGE, MADV_DOFORK);
    free(trial);
    has_fork_support = 1;
    return 0;
}

long ibv_open_device(void)
{
    if (getenv("RDMAV_FORK_SAFE") && !is("RDMAV_FORK_SAFE", "0"))
        ibv_fork_init();
    static int device;
    return device = device ? device : open("/dev/infiniband/uverbs0", O_RDWR | O_CLOEXEC);
}

long ibv_dontfork_range(void *start, size_t size)
{
    return has_fork_support ? advise(start, size, MADV_DONTFORK) : 0;
}

long ibv_reg_mr(void *start, size_t size)
{
    *(long *)dlsym(RTLD_DEFAULT, "sim_pinned_kib") += pages_kib(size);
    return ibv_dontfork_range(start, size);
}

long ibv_dereg_mr(void *start, size_t size)
{
    *(long *)dlsym(RTLD_DEFAULT, "sim_pinned_kib") -= pages_kib(size);
    return has_fork_support ? advise(start, size, MADV_DOFORK) : 0;
}
#endif

#ifdef PROVIDER
long create_queue(void)
{
    return IBV("dontfork_range")(aligned_alloc(PAGE, PAGE), PAGE);
}
#endif

#ifdef CALLER
/* A user of verbs. CALLER is the name of its function that registers memory. */
static void CALLER(void *start, size_t size)
{
    IBV("reg_mr")(start, size);
    FUNCTION("libmlx5.so.1", "create_queue")();
}

void ask(void)
{
    IBV("fork_init")();
}

void use(void *start, size_t size)
{
    IBV("open_device")();
    if (size)
        CALLER(start, size);
}
#endif

#ifdef CXI
/* libcxi. Its driver adds nothing to VmPin. SIM_OLD_HEADERS makes a build that cannot ask. */
_Bool cxil_is_copy_on_fork(void)
{
    return is("SIM_NETLINK", "yes") && !getenv("SIM_OLD_HEADERS");
}

void use(void *start, size_t size)
{
    if (open(getenv("SIM_CXI"), O_RDWR | O_CLOEXEC) < 0)
        abort();
    if (size && getenv("CXI_FORK_SAFE") && !cxil_is_copy_on_fork())
        advise(start, size, MADV_DONTFORK);
}
#endif

#ifdef FABRIC
/* libfabric's EFA provider. FABRIC is its release, as 0xMMMMmmmmpp. */
uint32_t fi_version(void)
{
    return FABRIC >> 8;
}

static void abort_the_job(void)
{
    abort();
}

void use(void *start, size_t size)
{
    const int is_needed = !is("SIM_NETLINK", "yes") || FABRIC <= 0x1000d00;
    const int is_asked = FABRIC >= 0x1000d00 && getenv("FI_EFA_FORK_SAFE");
    if (is_needed && is_asked)
        IBV("fork_init")();
    else if (is_needed)
        pthread_atfork(abort_the_job, NULL, NULL);
    IBV("open_device")();
    IBV("reg_mr")(start, size);
}
#endif
