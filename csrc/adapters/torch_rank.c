/* Learns the rank from torch.distributed. Ray Train, Lightning and torch's own spawn choose it
 * after the process has started, and not all of them put it in a variable. */
#include "adapters/adapters.h"
#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "output/enter.h"
#include "output/records.h"
#include "stalls/watchdog.h"

#define BACKEND_CONSTRUCTOR "_ZN4c10d7BackendC2Eii" /* c10d::Backend(rank, size), from 2.0 */
#define SET_GLOBAL_RANK "_ZN3c1013SetGlobalRankEl"

static struct fg_diversion row, global_rank_row;
static pid_t has_group;
static int world_size; /* of the last group that gave a rank */

/* The fake backend, which only traces a job of some size, is built in the Python bindings. */
static bool is_fake(uintptr_t caller)
{
    struct fg_extent library;
    return fg_object_at(caller, &library) &&
           fg_starts_with(fg_object_name(&library.object), "libtorch_python");
}

/* The default group is made first. A smaller one than the launcher's is only a part of the job. */
static bool is_world(int size, uintptr_t caller)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    if (has_group == held.pid || is_fake(caller))
        return false;
    has_group = held.pid;
    const bool is_launchers = fg_records_are_of_rank() && fg_process.place.world_size != world_size;
    return size > 1 && !(is_launchers && size < fg_process.place.world_size);
}

static void record_rank(void)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    if (!fg_is_in_ray()) /* Ray kills its workers as it likes, so their ends say nothing. */
        fg_records_mark_rank();
    struct fg_text *json = fg_record_begin("rank");
    fg_json_number(json, "rank", fg_process.place.rank);
    fg_json_number(json, "world_size", fg_process.place.world_size);
    fg_json_number(json, "port", fg_parse_number(fg_getenv("MASTER_PORT") ?: "", NULL));
    fg_json_bool(json, "is_rank", fg_records_are_of_rank());
    fg_json_number(json, "pid_namespace", fg_pid_namespace());
    fg_record_commit(json);
}

static void *construct(void *backend, int rank, int size)
{
    if (fg_settings.is_enabled && rank >= 0 && is_world(size, FG_CALL_SITE)) {
        fg_watchdog_forget_world(world_size);
        world_size = size;
        fg_watchdog_set_rank(rank, size);
        record_rank();
    }
    return ((typeof(&construct))row.real)(backend, rank, size);
}

/* destroy_process_group passes -1. A Ray actor may then join another world. */
static void set_global_rank(int64_t rank)
{
    if (rank < 0)
        has_group = 0;
    ((typeof(&set_global_rank))global_rank_row.real)(rank);
}

static struct fg_diversion global_rank_row = {.name = SET_GLOBAL_RANK, .wrapper = set_global_rank};
static struct fg_diversion row = {.name = BACKEND_CONSTRUCTOR, .wrapper = construct};

const struct fg_adapter fg_torch_rank = {BACKEND_CONSTRUCTOR, FG_FOR_FORKS, &row, .row_count = 1};
const struct fg_adapter fg_torch_world_end = {SET_GLOBAL_RANK, FG_FOR_FORKS, &global_rank_row,
                                              .row_count = 1};
