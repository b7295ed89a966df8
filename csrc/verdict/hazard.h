/* The verdict: what would happen if this process forked now. Hold the lock. */
#pragma once

#include "catalogue.h"
#include "threads/census.h"
#include "verdict/devices.h"
#include "verdict/handlers.h"

enum fg_verdict {
    FG_SAFE, /* for the fabric. It is called child-may-hang if the census is armed. */
    FG_UNKNOWN,
    FG_WILL_ABORT,
    FG_UNSAFE,
    FG_CHILD_MAY_CRASH
};

struct fg_hazard {
    enum fg_verdict verdict;
    enum fg_problem problem; /* FG_NO_PROBLEM when safe */
    fg_handler_set armed, aborting;
    bool handlers_are_certain; /* We know every handler, and what each would do. */
    struct fg_release release; /* of the libfabric that causes the problem */
    struct fg_devices devices;
    enum fg_answer is_marked; /* Children do not inherit some pages. */
    struct fg_fork_support fork_support;
    bool is_assumed;                /* All this comes from a profile, and not from this machine. */
    const struct fg_census *census; /* NULL for a restart */
};

/* A probe costs one clone, once. Without it, a handler's behaviour is inferred from its release. */
void fg_hazard_assess(struct fg_hazard *hazard, bool may_probe);

/* The abort protects nothing: no device is open, or the kernel confirms copy-on-fork. */
bool fg_hazard_is_false_alarm(const struct fg_hazard *hazard);

/* Without its aborting handlers, the fork would be safe, or lack only NCCL's pages. */
bool fg_hazard_can_be_skipped(const struct fg_hazard *hazard);

const char *fg_hazard_verdict_name(const struct fg_hazard *hazard);

/* Writes the verdict, the problem, the lost threads and the fabric's state. */
void fg_hazard_write(const struct fg_hazard *hazard, struct fg_text *json);
