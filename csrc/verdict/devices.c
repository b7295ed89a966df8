#include "devices.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#define VERBS_DIRECTORY "/dev/infiniband"
#define SLINGSHOT_DEVICE "/dev/cxi0"

struct scan {
    dev_t file_system;
    void (*visit)(int fd, const char *name, void *context);
    void *context;
};

static bool note_any(int number, void *is_found)
{
    (void)number;
    *(bool *)is_found = true;
    return false;
}

bool fg_host_has_rdma(void)
{
    bool is_found = false;
    fg_each_numbered_entry(VERBS_DIRECTORY, note_any, &is_found);
    fg_each_numbered_entry("/sys/class/infiniband", note_any, &is_found);
    return is_found;
}

static bool visit_if_device(int fd, void *context)
{
    const struct scan *scan = context;
    struct stat status;
    char path[64];
    /* fstat is far cheaper than readlink, and rules out nearly every descriptor. */
    if (fg_fstat(fd, &status) && (S_ISCHR(status.st_mode) || status.st_dev == scan->file_system) &&
        fg_descriptor_path(fd, path, sizeof path) &&
        (fg_starts_with(path, VERBS_DIRECTORY "/uverbs") || fg_starts_with(path, "/dev/hfi1") ||
         fg_starts_with(path, "/dev/cxi")))
        scan->visit(fd, fg_basename(path), scan->context);
    return true;
}

/* False if the descriptors could not be listed. */
static bool each_open_device(void (*visit)(int fd, const char *name, void *context), void *context)
{
    struct stat nodes;
    if (!fg_stat(VERBS_DIRECTORY, &nodes) && !fg_stat(SLINGSHOT_DEVICE, &nodes))
        return true;
    return fg_each_numbered_entry("/proc/self/fd", visit_if_device,
                                  &(struct scan){nodes.st_dev, visit, context});
}

static void add_name(int fd, const char *name, void *names)
{
    (void)fd;
    struct fg_text *text = names;
    if (!strstr(text->data, name) && fg_text_room(text) > strlen(name) + 2) {
        fg_text_add(text, text->length ? ", " : "");
        fg_text_add(text, name);
    }
}

/* The number stays taken, so that the library's late calls cannot reach a file of the job's. */
static void point_at_nothing(int fd, const char *name, void *unused)
{
    (void)name, (void)unused;
    const int nothing = fg_open("/dev/null", O_RDONLY);
    if (nothing >= 0) {
        syscall(SYS_dup3, nothing, fd, O_CLOEXEC);
        fg_close(nothing);
    }
}

void fg_devices_disown(void)
{
    each_open_device(point_at_nothing, NULL);
}

static void note_if_efa(int fd, const char *name, void *is_found)
{
    (void)fd;
    char path[128], driver[128];
    struct fg_text text = FG_TEXT(path);
    fg_text_add(&text, "/sys/class/infiniband_verbs/");
    fg_text_add(&text, name);
    fg_text_add(&text, "/device/driver");
    if (fg_read_link(path, driver, sizeof driver) && strcmp(fg_basename(driver), "efa") == 0)
        *(bool *)is_found = true;
}

bool fg_devices_include_efa(void)
{
    bool is_found = false;
    each_open_device(note_if_efa, &is_found);
    return is_found;
}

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

/* RDMA_NLDEV_CMD_SYS_GET. Distributions backport copy-on-fork, so the version cannot say. */
static bool ask_kernel(int link)
{
    enum {
        SYS_GET_REQUEST = (5 << 10) + 6,
        COPY_ON_FORK_ATTRIBUTE = 93
    };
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

bool fg_kernel_copies_on_fork(void)
{
    static enum fg_answer answer = FG_CANNOT_TELL;
    if (answer == FG_CANNOT_TELL) {
        const int link =
            (int)syscall(SYS_socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA);
        if (link < 0)
            return false;
        answer = ask_kernel(link) ? FG_YES : FG_NO;
        fg_close(link);
    }
    return answer == FG_YES;
}

void fg_devices_read(struct fg_devices *devices)
{
    static char status[8192];

    *devices = (struct fg_devices){.pinned_kib = -1, .huge_kib = -1};
    struct fg_text names = FG_TEXT(devices->names);
    const bool is_listed = each_open_device(add_name, &names);
    devices->any_open = names.length ? FG_YES : is_listed ? FG_NO : FG_CANNOT_TELL;
    if (devices->any_open == FG_NO)
        return;

    fg_read_file("/proc/self/status", status, sizeof status);
    devices->pinned_kib = fg_labelled_number(status, "\nVmPin:");
    devices->huge_kib = fg_labelled_number(status, "\nHugetlbPages:");
    devices->copy_on_fork = fg_kernel_copies_on_fork();
}

void fg_devices_write(const struct fg_devices *devices, struct fg_text *json)
{
    if (devices->any_open == FG_CANNOT_TELL) {
        fg_json_null(json, "devices");
    } else {
        fg_json_open(json, "devices", '[');
        for (const char *rest = devices->names; *rest; rest += strspn(rest, ", ")) {
            char name[32];
            struct fg_text text = FG_TEXT(name);
            fg_text_add_bytes(&text, rest, strcspn(rest, ","));
            fg_json_string(json, NULL, name);
            rest += strcspn(rest, ",");
        }
        fg_json_close(json, ']');
    }
    fg_json_number(json, "pinned_kib", devices->pinned_kib);
    if (devices->any_open == FG_NO)
        fg_json_null(json, "copy_on_fork");
    else
        fg_json_bool(json, "copy_on_fork", devices->copy_on_fork);
}
