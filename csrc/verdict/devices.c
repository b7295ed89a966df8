#include "verdict/devices.h"

#include <fcntl.h>
#include <string.h>

#include "base/procfs.h"

#define VERBS_DIRECTORY "/dev/infiniband"
#define SLINGSHOT_NODE "/dev/cxi"
#define OMNI_PATH_NODE "/dev/hfi1"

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
        (fg_starts_with(path, VERBS_DIRECTORY "/uverbs") || fg_starts_with(path, OMNI_PATH_NODE) ||
         fg_starts_with(path, SLINGSHOT_NODE)))
        scan->visit(fd, fg_basename(path), scan->context);
    return true;
}

/* A container may be given any one of its host's adapters, and not the first. */
static bool find_numbered_node(const char *prefix, struct stat *node)
{
    for (int number = 0; number < 8; number++) {
        char path[24];
        FG_FORMAT(path, "%s%d", prefix, number);
        if (fg_stat(path, node))
            return true;
    }
    return false;
}

static bool find_node(struct stat *node)
{
    static bool has_only_verbs; /* Cached, because every fork on a host without RDMA gets here. */
    if (fg_stat(VERBS_DIRECTORY, node))
        return true;
    if (has_only_verbs)
        return false;
    has_only_verbs =
        !find_numbered_node(SLINGSHOT_NODE, node) && !find_numbered_node(OMNI_PATH_NODE "_", node);
    return !has_only_verbs;
}

/* False if the descriptors could not be listed. */
static bool each_open_device(void (*visit)(int fd, const char *name, void *context), void *context)
{
    struct stat nodes;
    if (!find_node(&nodes))
        return true;
    return fg_each_numbered_entry("/proc/self/fd", visit_if_device,
                                  &(struct scan){nodes.st_dev, visit, context});
}

static void add_device(int fd, const char *name, void *context)
{
    (void)fd;
    struct fg_devices *devices = context;
    devices->any_open = FG_YES;
    devices->has_verbs |= fg_starts_with(name, "uverbs");
    devices->has_slingshot |= fg_starts_with(name, "cxi");
    devices->hides_pinned |= !fg_starts_with(name, "uverbs");

    const size_t used = strlen(devices->names);
    struct fg_text rest = fg_text_over(devices->names + used, sizeof devices->names - used);
    if (!strstr(devices->names, name) && fg_text_room(&rest) > strlen(name) + 2)
        fg_text_format(&rest, used ? ", %s" : "%s", name);
}

/* Not close: the job could reuse the number, and the library would then write to the job's file. */
static void replace_with_dev_null(int fd, const char *name, void *unused)
{
    (void)name, (void)unused;
    const int nothing = fg_open("/dev/null", O_RDONLY);
    if (nothing >= 0) {
        syscall(SYS_dup3, nothing, fd, O_CLOEXEC);
        fg_close(nothing);
    }
}

void fg_devices_disconnect(void)
{
    each_open_device(replace_with_dev_null, NULL);
}

static void note_if_efa(int fd, const char *name, void *is_found)
{
    (void)fd;
    char path[128], driver[128];
    FG_FORMAT(path, "/sys/class/infiniband_verbs/%s/device/driver", name);
    if (fg_read_link(path, driver, sizeof driver) && strcmp(fg_basename(driver), "efa") == 0)
        *(bool *)is_found = true;
}

bool fg_devices_include_efa(void)
{
    bool is_found = false;
    each_open_device(note_if_efa, &is_found);
    return is_found;
}

void fg_devices_read(struct fg_devices *devices)
{
    static char status[8192];

    *devices = (struct fg_devices){.pinned_kib = -1, .huge_kib = -1};
    if (!each_open_device(add_device, devices) && devices->any_open == FG_NO)
        devices->any_open = FG_CANNOT_TELL;
    if (devices->any_open == FG_NO)
        return;

    fg_read_file("/proc/self/status", status, sizeof status);
    devices->pinned_kib = fg_labelled_number(status, "\nVmPin:");
    devices->huge_kib = fg_labelled_number(status, "\nHugetlbPages:");
    devices->thread_count = fg_labelled_number(status, "\nThreads:");
    devices->kernel = fg_kernel_copy_on_fork();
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
    if (devices->any_open == FG_NO || devices->kernel.copies == FG_CANNOT_TELL)
        fg_json_null(json, "copy_on_fork");
    else
        fg_json_bool(json, "copy_on_fork", devices->kernel.copies == FG_YES);
    if (devices->any_open != FG_NO)
        fg_json_bool(json, "copy_on_fork_reported", devices->kernel.is_reported);
}
