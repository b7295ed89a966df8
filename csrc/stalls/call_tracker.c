#include "stalls/call_tracker.h"

#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "adapters/horovod.h"
#include "base/settings.h"
#include "hooks/lifecycle.h"
#include "stalls/activity.h"
#include "stalls/call_sites.h"
#include "stalls/groups.h"
#include "stalls/watchdog.h"

struct fg_lane fg_lanes[FG_MAX_LANES];
static bool takes_part;

static __thread __attribute__((tls_model("initial-exec"))) struct {
    struct fg_lane *lane;
    bool has_asked;
} own;

static bool is_free(const struct fg_lane *lane, bool may_reuse)
{
    return !lane->thread || (may_reuse && syscall(SYS_tgkill, fg_pid(), lane->thread, 0) != 0);
}

static struct fg_lane *claim_lane(uintptr_t caller)
{
    own.has_asked = true;
    const struct fg_held held = fg_enter();
    /* Horovod's own thread calls MPI all the time, whether or not the job gets on. */
    const bool is_ignored = fg_tid() != fg_pid() && fg_horovod_holds(caller);
    for (size_t i = 0; !is_ignored && !own.lane && i < 2 * FG_MAX_LANES; i++) {
        struct fg_lane *lane = &fg_lanes[i % FG_MAX_LANES];
        if (is_free(lane, i >= FG_MAX_LANES)) {
            *lane = (struct fg_lane){.thread = fg_tid()};
            own.lane = lane;
        }
    }
    takes_part = true;
    fg_unlock(held);
    fg_watchdog_start();
    return own.lane;
}

struct fg_lane *fg_call_enter(struct fg_step step, uintptr_t caller, uintptr_t depth)
{
    if (!fg_settings.stall_after_ms)
        return NULL;
    struct fg_lane *lane = own.has_asked ? own.lane : claim_lane(caller);
    if (!lane)
        return NULL;
    /* A call that is no deeper than the open one shows that an exception has left that one. */
    const bool is_open = lane->changes & 1;
    if (is_open && (depth < lane->depth || (depth == lane->depth && depth == FG_OUTERMOST)))
        return NULL;
    if (step.kind == FG_START)
        fg_activity_before_start();
    const uint64_t changes = lane->changes + 1 + is_open;
    step.site = (uint16_t)fg_call_site_now(caller);
    lane->steps[changes / 2 % FG_KEPT_STEPS] = step;
    lane->depth = depth;
    lane->label[0] = '\0';
    __atomic_store_n(&lane->changes, changes, __ATOMIC_RELEASE);
    return lane;
}

void fg_call_leave(struct fg_lane *lane, bool has_failed)
{
    if (!lane || !(lane->changes & 1))
        return;
    if (fg_lane_step(lane, lane->changes)->kind == FG_START)
        fg_activity_after_start();
    if (has_failed)
        lane->failed_at = lane->changes + 1;
    __atomic_store_n(&lane->changes, lane->changes + 1, __ATOMIC_RELEASE);
}

bool fg_progress_takes_part(void)
{
    return takes_part;
}

uint64_t fg_calls_total(void)
{
    uint64_t total = 0;
    for (size_t i = 0; i < FG_MAX_LANES && fg_lanes[i].thread; i++)
        total += __atomic_load_n(&fg_lanes[i].changes, __ATOMIC_ACQUIRE);
    return total;
}

const struct fg_step *fg_lane_step(const struct fg_lane *lane, uint64_t changes)
{
    return &lane->steps[(changes - 1) / 2 % FG_KEPT_STEPS];
}

void fg_step_write(const struct fg_step *step, struct fg_text *json)
{
    static const char *const kinds[] = {
        [FG_COLLECTIVE] = "collective",
        [FG_MESSAGE] = "message",
        [FG_START] = "start",
        [FG_SHUTDOWN] = "shutdown",
    };
    fg_json_string(json, "name", step->name ? step->name : "?");
    fg_json_string(json, "kind", kinds[step->kind % FG_COUNT(kinds)]);
    fg_json_number(json, "group", fg_group_short_id(step->group));
    fg_json_number(json, "number", step->number ? step->number : -1);
    fg_json_number(json, "peer", step->peer);
    fg_call_site_write(step->site, json);
}

void fg_progress_write_left(struct fg_text *json)
{
    const struct fg_lane *busiest = &fg_lanes[0];
    for (const struct fg_lane *lane = fg_lanes; lane < fg_lanes + FG_MAX_LANES; lane++)
        busiest = lane->changes > busiest->changes ? lane : busiest;
    fg_json_open(json, "left", '[');
    uint64_t changes = busiest->changes & ~UINT64_C(1);
    for (int listed = 1; changes && listed < FG_KEPT_STEPS; listed++, changes -= 2) {
        fg_json_open(json, NULL, '{');
        fg_step_write(fg_lane_step(busiest, changes), json);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}

FG_RUN_BY_CHILD void fg_calls_forget(void)
{
    if (!takes_part)
        return;
    takes_part = own.has_asked = false;
    own.lane = NULL;
    for (size_t i = 0; i < FG_MAX_LANES && fg_lanes[i].thread; i++)
        fg_lanes[i] = (struct fg_lane){0};
    fg_groups_forget();
}
