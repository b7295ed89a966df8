/* This process's open RDMA devices and pinned memory, read from the kernel, not from a library. */
#pragma once

#include "base/json.h"
#include "verdict/kernel.h"

struct fg_devices {
    enum fg_answer any_open;
    char names[96];     /* "uverbs0, uverbs1" */
    int64_t pinned_kib; /* -1 when unknown */
    int64_t huge_kib;   /* hugetlb memory, pinned or not */
    int64_t thread_count;
    bool has_verbs, has_slingshot;
    bool hides_pinned;             /* A device other than verbs may not count in pinned_kib. */
    struct fg_copy_on_fork kernel; /* asked only when a device may be open */
};

/* Hold the lock. */
void fg_devices_read(struct fg_devices *devices);
void fg_devices_write(const struct fg_devices *devices, struct fg_text *json);

/* In a child: replaces the device descriptors with /dev/null. Otherwise libfabric's destructor
 * would destroy the parent's queues when the child calls exit. */
void fg_devices_disconnect(void);

bool fg_host_has_rdma(void);

/* Whether an open device is an Elastic Fabric Adapter. */
bool fg_devices_include_efa(void);
