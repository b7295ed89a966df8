#include "verdict/review.h"

#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "loader/real.h"
#include "output/deduplication.h"
#include "output/enter.h"
#include "output/message.h"
#include "output/records.h"
#include "output/sites.h"
#include "output/unlisted.h"
#include "stacks/python/source_line.h"
#include "stacks/python/traceback.h"
#include "verdict/allow.h"
#include "verdict/assumption.h"
#include "verdict/evidence.h"

/* With more frames, each depth of a recursion (as in a shell) would become a site of its own. */
#define NATIVE_FRAMES_IN_KEY 3

/* Address randomisation keeps the offset within a page, so that is the same in every process. */
#define WITHIN_PAGE 0xfff

static const char action_names[][8] = {
    [FG_LOGGED] = "logged",   [FG_ALLOWED] = "allowed", [FG_REFUSED] = "refused",
    [FG_ABORTED] = "aborted", [FG_SPAWNED] = "spawned", [FG_SKIPPED] = "skipped",
    [FG_SERVED] = "served",
};

static enum fg_action decide(const struct fg_hazard *hazard, const struct fg_attempt *call)
{
    const enum fg_mode mode = fg_settings.mode;
    if (call->purpose == FG_PURPOSE_SERVED)
        return FG_SERVED;
    if (hazard->verdict == FG_SAFE)
        return FG_LOGGED;

    if (call->purpose == FG_PURPOSE_EXEC && (mode == FG_MODE_SPAWN || mode == FG_MODE_FIX))
        return FG_SPAWNED;
    if (mode == FG_MODE_FIX && fg_hazard_can_be_skipped(hazard))
        return FG_SKIPPED;

    if (fg_allow_is_active())
        return FG_ALLOWED;
    if (hazard->verdict == FG_UNKNOWN) /* Never break a job that may work. */
        return FG_LOGGED;
    if (mode == FG_MODE_FIX && hazard->verdict == FG_CHILD_MAY_CRASH &&
        hazard->fork_support.conditions & FG_IF_MARKED_BY_EFA)
        return FG_LOGGED; /* fix sets FI_EFA_FORK_SAFE itself, and the parent's data is safe. */
    if (mode == FG_MODE_ABORT)
        return FG_ABORTED;
    const bool refuses = mode == FG_MODE_RAISE || mode == FG_MODE_FIX;
    return refuses && !call->is_too_late ? FG_REFUSED : FG_LOGGED;
}

static void add_outcome(struct fg_facts *facts, const struct fg_attempt *call,
                        enum fg_action action)
{
    fg_facts_set(facts, FG_IF_REFUSED, action == FG_REFUSED);
    fg_facts_set(facts, FG_IF_ABORTED, action == FG_ABORTED);
    fg_facts_set(facts, FG_IF_SPAWNED | FG_IF_CURED, action == FG_SPAWNED);
    fg_facts_set(facts, FG_IF_SKIPPED | FG_IF_CURED, action == FG_SKIPPED);
    fg_facts_set(facts, FG_IF_SERVED | FG_IF_CURED, action == FG_SERVED);
    fg_facts_set(facts, FG_IF_PREEXEC_FN, call->purpose == FG_PURPOSE_PREEXEC_FN);
}

static uint64_t hash_place(uint64_t hash, struct fg_blame *blame, uintptr_t address_mask)
{
    if (blame->where.file[0])
        return fg_hash_number(fg_hash_string(hash, blame->where.file), (uint64_t)blame->where.line);
    const struct fg_native_stack *stack = fg_blame_native_stack(blame);
    for (size_t i = 0; i < stack->depth && i < NATIVE_FRAMES_IN_KEY; i++)
        hash = fg_hash_number(hash, stack->frames[i].address & address_mask);
    return hash;
}

static void print_harmless(const struct fg_hazard *hazard, const struct fg_site_details *details)
{
    struct fg_text text = fg_message_begin_harmless(fg_hazard_verdict_name(hazard), details);
    for (int start = -1; fg_census_next(hazard->census, &start);)
        fg_message_add_advice(&text, FG_CHILD_MAY_HANG, fg_census_facts(hazard->census, start));
    fg_message_send(&text);
}

static void print_message(const struct fg_hazard *hazard, const struct fg_site_details *details,
                          enum fg_action action, uint64_t place)
{
    const bool is_safe = hazard->verdict == FG_SAFE;
    /* The fork server prints its own message. */
    const bool is_silent =
        action == FG_ALLOWED || action == FG_SERVED || (is_safe && !fg_settings.is_verbose);
    if (is_silent || !fg_dedup_is_new(place))
        return;
    if (is_safe)
        print_harmless(hazard, details);
    else if (details->facts.conditions & FG_IF_CURED)
        fg_message_cure(hazard->problem, details);
    else
        fg_message_diagnosis(hazard->problem, details);
}

static const struct fg_site_details *collect_details(const struct fg_hazard *hazard,
                                                     struct fg_blame *blame,
                                                     const struct fg_attempt *call,
                                                     enum fg_action action)
{
    static struct fg_site_details details;
    struct fg_text place = FG_TEXT(details.at);
    fg_native_name(fg_blame_native_stack(blame));
    fg_blame_describe(blame, &place);
    const bool is_subprocess =
        call->purpose == FG_PURPOSE_EXEC || call->purpose == FG_PURPOSE_PREEXEC_FN;
    fg_blame_route(blame, call->name, is_subprocess, &details.route);
    const bool is_shown = hazard->verdict != FG_SAFE || fg_settings.is_verbose;
    details.traceback = is_shown ? fg_traceback(blame) : "";
    fg_source_line(&blame->where, details.source, sizeof details.source);
    if (call->restart)
        details.facts = *call->restart;
    else
        fg_evidence_collect(hazard, &details.route, &details.facts);
    add_outcome(&details.facts, call, action);
    return &details;
}

static __attribute__((noinline)) void write_process(struct fg_text *json)
{
    /* Workers often set RANK themselves, long after we have started. */
    const struct fg_rank place_now = fg_rank_read();
    if (place_now.rank >= 0 && !fg_process.is_place_from_framework)
        fg_process.place = place_now;

    fg_json_string(json, "host", fg_process.host);
    fg_json_number(json, "pid", fg_process.pid);
    fg_json_number(json, "rank", fg_process.place.rank);
    fg_json_number(json, "world_size", fg_process.place.world_size);
    fg_json_string(json, "worker", fg_ray_worker_name());

    struct fg_task thread = {0};
    fg_task_read(0, fg_tid(), &thread);
    fg_json_open(json, "thread", '{');
    fg_json_number(json, "id", fg_tid());
    fg_json_string(json, "name", thread.name);
    fg_json_close(json, '}');
}

static void write_place(const struct fg_blame *blame, const struct fg_site_details *details,
                        struct fg_text *json)
{
    fg_frame_write(&blame->where, "where", json);
    fg_json_string(json, "source", details->source);
    fg_json_string(json, "through", details->route.text);
    fg_json_bool(json, "native_thread", blame->is_borrowed);
    fg_python_stack_write_inner(blame->python_thread, FG_MAX_PYTHON_FRAMES, json);
    fg_native_write(&blame->native, json);
}

static struct fg_site *record(const struct fg_hazard *hazard, const struct fg_attempt *call,
                              enum fg_action action)
{
    struct fg_blame *blame = fg_blame_now();
    const uint64_t kind =
        fg_hash_string(fg_hash_number(FG_HASH_START, hazard->problem | action << 8),
                       fg_hazard_verdict_name(hazard));
    const uint64_t place = hash_place(kind, blame, UINTPTR_MAX);
    bool is_shared;
    struct fg_site *site = fg_site_for(fg_hash_number(place, call->caller), kind,
                                       hazard->verdict != FG_SAFE, &is_shared);
    if (site->count > 0) {
        fg_site_count(site);
        return site;
    }

    site->is_unlisted =
        hazard->verdict == FG_SAFE && !fg_unlisted_may_list(hash_place(kind, blame, WITHIN_PAGE));
    const struct fg_site_details *details = collect_details(hazard, blame, call, action);
    struct fg_text *json = fg_record_begin(call->restart ? "restart" : "fork");
    fg_json_number(json, "site", fg_site_number(site));
    fg_json_string(json, "call", call->name);
    fg_json_string(json, "action", action_names[action]);
    fg_json_bool(json, "overflow", is_shared);
    write_process(json);
    fg_hazard_write(hazard, json);
    fg_facts_write(&details->facts, json);
    write_place(blame, details, json);
    fg_record_end(json);
    fg_site_describe(site, details, json);

    fg_site_count(site);
    if (hazard->verdict != FG_SAFE)
        fg_sites_flush(); /* The process may die in this fork. */
    print_message(hazard, details, action, place);
    return site;
}

static void assess_restart(const struct fg_facts *facts, struct fg_hazard *hazard)
{
    *hazard = (struct fg_hazard){
        .verdict = facts->conditions & FG_IF_UNDECIDED ? FG_UNKNOWN : FG_UNSAFE,
        .problem = FG_EXEC_AFTER_MPI_INIT,
    };
    fg_devices_read(&hazard->devices);
}

struct fg_decision fg_review(const struct fg_attempt *call)
{
    struct fg_hazard hazard;
    struct fg_decision decision = {.action = FG_LOGGED, .reviewed = (fg_handler_set)~0u};
    if (!fg_settings.is_enabled)
        return decision;

    const struct fg_held held = fg_enter();
    if (call->restart)
        assess_restart(call->restart, &hazard);
    else
        fg_hazard_assess(&hazard, call->purpose != FG_PURPOSE_SERVED);
    decision.child_lacks_pages = hazard.is_marked == FG_YES;
    if (!call->restart && !call->is_spawn_on_cluster)
        fg_assumption_apply(&hazard);
    decision.reviewed = hazard.armed;
    hazard.census = call->restart ? NULL : fg_census_take(false);
    decision.is_armed = hazard.census && hazard.census->is_armed;
    /* A library's fork handler may stop its threads, and they are then not lost. */
    decision.is_postponed =
        call->may_postpone && hazard.verdict == FG_SAFE && hazard.census->has_native_threads;
    if (decision.is_postponed) {
        fg_unlock(&held);
        return decision;
    }
    decision.action = decide(&hazard, call);
    decision.skipped = decision.action == FG_SKIPPED ? hazard.aborting : 0;
    decision.is_dangerous = hazard.verdict != FG_SAFE;
    const struct fg_site *site = record(&hazard, call, decision.action);
    decision.site = fg_site_number(site);
    decision.is_new_site = site->count == 1;
    fg_dedup_share();
    fg_unlock(&held);

    if (decision.action == FG_ABORTED)
        fg_abort_without_handler();
    return decision;
}
