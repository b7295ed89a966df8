/* The memory that /proc/PID/smaps shows as marked MADV_DONTFORK. Reading it can cost more than a
 * fork. Hold the lock. */
#pragma once

#include "verdict/kernel.h"

struct fg_smaps_marks {
    enum fg_answer any;
    int64_t private_kib; /* what a fork would otherwise make copy-on-write */
};

/* A pid of 0 is this process, and an address of 0 is any. Stops at enough_kib of marked memory. */
struct fg_smaps_marks fg_smaps_find_marks(pid_t pid, uintptr_t address, int64_t enough_kib);
