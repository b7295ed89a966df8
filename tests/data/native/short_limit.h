/* As jobs/stall_limit.py: on a loaded machine, a job's set-up can take longer than the limit. */
#pragma once

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

static void set_limit(int64_t ms)
{
    void (*watch)(int, int64_t, int) = dlsym(RTLD_DEFAULT, "forkguard_watch");
    if (watch && getenv("FORKGUARD_STALL_AFTER"))
        watch(1, ms, getenv("FORKGUARD_KILL_ON_STALL") != NULL);
}

static void lift_limit(void)
{
    set_limit(3600000);
}

static void apply_limit(void)
{
    set_limit(1000 * atoi(getenv("FORKGUARD_STALL_AFTER") ?: "0"));
}
