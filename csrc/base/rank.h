/* This process's rank, from the variables of the innermost launcher. */
#pragma once

#include "base/system.h"
#include "base/text.h"

struct fg_rank {
    int rank, world_size; /* -1 when unknown */
};

struct fg_rank fg_rank_read(void);

/* Lightning starts the other ranks from the first, and sets no RANK. Known only on node 0. */
struct fg_rank fg_rank_from_lightning(void);

/* Whether Slurm itself started this process, as a batch script or a step's task. */
bool fg_is_slurm_task(void);

/* Whether this is a worker of Ray's, or descends from one. */
bool fg_is_in_ray(void);
/* The task or actor that such a worker runs now, as "ray::load", or NULL. Hold the lock. */
const char *fg_ray_worker_name(void);

/* Whether a program that gets this environment is a rank. Safe in the child of a vfork. */
bool fg_rank_is_in(char *const *environment);

/* A number that differs between the launches of one run, such as Slurm steps or torchrun's
 * attempts. 0 if unknown. */
int64_t fg_rank_launch(void);

/* Whether the launcher will start the ranks again if they fail. */
bool fg_rank_is_restarted(void);

/* Adds "launchers": each one whose rank variable is set, the innermost first. */
void fg_rank_write_launchers(struct fg_text *json);

/* Whether this program is the first of a run or of a rank, and not a helper of one. Call it once,
 * before main: it updates FORKGUARD_LINEAGE for the descendants. */
bool fg_rank_claim_lead(void);
