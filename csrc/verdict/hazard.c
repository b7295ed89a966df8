#include "verdict/hazard.h"

#include "base/settings.h"
#include "verdict/probe.h"

/* What the handler does according to its release's source, for when probing it would be unsafe. */
static enum fg_prediction infer(const struct fg_fabric_handler *handler)
{
    const int release = handler->release.number;
    if (handler->registration.parent || handler->registration.child)
        return FG_HANDLER_RETURNS; /* The aborting handler has no parent or child handler. */
    if (release < FG_RELEASE(1, 11, 0))
        return FG_HANDLER_UNKNOWN;
    if (release < FG_RELEASE(1, 13, 0))
        return fg_fork_safe_variables() & FG_VARIABLE_VERBS ? FG_HANDLER_RETURNS
                                                            : FG_HANDLER_ABORTS;
    if (release < FG_RELEASE(1, 16, 0) ||
        (release == FG_RELEASE(1, 16, 0) && !handler->release.lacks_patch))
        return FG_HANDLER_ABORTS;
    /* From 1.16.1, fork support arms a handler that only empties the registration cache. */
    return handler->variables_at_start ? FG_HANDLER_RETURNS : FG_HANDLER_ABORTS;
}

static enum fg_prediction predict(struct fg_fabric_handler *handler, bool may_probe)
{
    /* No release has a handler that lets one fork pass and aborts a later one. */
    if (handler->has_returned)
        return FG_HANDLER_RETURNS;

    const unsigned variables = fg_fork_safe_variables();
    const bool is_current = handler->is_probed && handler->variables_at_probe == variables;
    if (!is_current) {
        if (!may_probe)
            return infer(handler);
        handler->probe_result = fg_probe(handler->registration.prepare);
        handler->variables_at_probe = variables;
        handler->is_probed = true;
    }
    return handler->probe_result == FG_HANDLER_UNKNOWN ? infer(handler) : handler->probe_result;
}

/* Returns whether every handler's behaviour is known. */
static bool assess_handlers(struct fg_hazard *hazard, bool may_probe)
{
    bool is_certain = fg_handlers_are_all_known();
    for (int index = 0; hazard->armed >> index; index++) {
        if (!(hazard->armed & 1u << index))
            continue;
        struct fg_fabric_handler *handler = fg_fabric_handler(index);
        const enum fg_prediction prediction = predict(handler, may_probe);
        if (prediction == FG_HANDLER_ABORTS)
            hazard->aborting |= (fg_handler_set)(1u << index);
        if (prediction == FG_HANDLER_ABORTS || !hazard->release.number)
            hazard->release = handler->release;
        is_certain &= prediction != FG_HANDLER_UNKNOWN;
    }
    return is_certain;
}

static void conclude(struct fg_hazard *hazard, enum fg_verdict verdict, enum fg_problem problem)
{
    hazard->verdict = verdict;
    hazard->problem = problem;
}

static bool may_have_pinned(const struct fg_devices *devices)
{
    return devices->any_open != FG_NO && (devices->pinned_kib != 0 || devices->hides_pinned);
}

static bool are_pinned_pages_copied(const struct fg_devices *devices)
{
    return devices->kernel.copies == FG_YES ||
           (devices->kernel.copies_ordinary_pages && devices->huge_kib == 0);
}

/* Nothing is pinned, but that may change before the kernel makes the fork. */
static bool may_pin_meanwhile(const struct fg_hazard *hazard)
{
    const int own_threads = fg_settings.is_watched;
    return hazard->devices.has_verbs && !hazard->fork_support.will_mark &&
           hazard->devices.thread_count - own_threads > 1;
}

static void conclude_from_memory(struct fg_hazard *hazard)
{
    const struct fg_devices *devices = &hazard->devices;
    const bool has_fabric = fg_fabric_is_loaded(FG_LIBFABRIC) || fg_fabric_is_loaded(FG_LIBIBVERBS);
    if (devices->any_open == FG_NO || (devices->any_open == FG_CANNOT_TELL && !has_fabric))
        return;
    hazard->is_marked = fg_fork_support_read(devices, &hazard->fork_support);

    const struct fg_fork_support *support = &hazard->fork_support;
    const bool is_verbs_exposed = devices->pinned_kib > 0 && support->is_off_in_verbs;
    const bool is_protected =
        hazard->is_marked == FG_YES && !support->may_be_partial && !is_verbs_exposed;
    const bool is_parent_at_risk =
        may_have_pinned(devices) && !are_pinned_pages_copied(devices) && !is_protected;
    const bool is_risk_proved = devices->pinned_kib > 0 && devices->kernel.copies == FG_NO &&
                                (hazard->is_marked == FG_NO || is_verbs_exposed);
    /* NCCL puts the memory that it registers on pages of its own, which children do not need. Only
     * a buffer that the job registers through NCCL can share a page, and we cannot detect that. */
    const bool may_be_harmless =
        hazard->is_marked == FG_CANNOT_TELL ||
        support->conditions & (FG_IF_ONLY_NCCL_PAGES | FG_IF_MARKED_UNSEEN);

    if (is_parent_at_risk)
        conclude(hazard, is_risk_proved ? FG_UNSAFE : FG_UNKNOWN, FG_FORK_CORRUPTS_MEMORY);
    else if (hazard->is_marked != FG_NO)
        conclude(hazard, may_be_harmless ? FG_UNKNOWN : FG_CHILD_MAY_CRASH, FG_CHILD_SEGFAULT);
    else if (devices->pinned_kib < 0 ||
             (may_pin_meanwhile(hazard) && !are_pinned_pages_copied(devices)))
        conclude(hazard, FG_UNKNOWN, FG_FORK_CORRUPTS_MEMORY);
}

void fg_hazard_assess(struct fg_hazard *hazard, bool may_probe)
{
    if (fg_fabric_is_loaded(FG_LIBFABRIC))
        fg_handlers_adopt();

    *hazard = (struct fg_hazard){.verdict = FG_SAFE, .armed = fg_handlers_armed()};
    fg_devices_read(&hazard->devices);
    hazard->handlers_are_certain =
        assess_handlers(hazard, may_probe && !may_have_pinned(&hazard->devices));

    conclude_from_memory(hazard);
    if (hazard->aborting)
        conclude(hazard, FG_WILL_ABORT, FG_EFA_FORK_ABORT);
    else if (!hazard->handlers_are_certain && hazard->verdict == FG_SAFE)
        conclude(hazard, FG_UNKNOWN, FG_EFA_FORK_ABORT);
}

bool fg_hazard_is_false_alarm(const struct fg_hazard *hazard)
{
    /* The kernel's version alone is not enough evidence to override libfabric's safety check. */
    const struct fg_copy_on_fork *kernel = &hazard->devices.kernel;
    return hazard->verdict == FG_WILL_ABORT &&
           (hazard->devices.any_open == FG_NO || (kernel->copies == FG_YES && kernel->is_reported));
}

bool fg_hazard_can_be_skipped(const struct fg_hazard *hazard)
{
    for (int index = 0; hazard->aborting >> index; index++) {
        /* Only the prepare handler is skipped, so the other two would undo work never done. */
        const struct fg_registration *registration = &fg_fabric_handler(index)->registration;
        if ((hazard->aborting & 1u << index) && (registration->parent || registration->child))
            return false;
    }
    return hazard->handlers_are_certain && fg_hazard_is_false_alarm(hazard) &&
           (hazard->is_marked == FG_NO || hazard->fork_support.conditions & FG_IF_ONLY_NCCL_PAGES);
}

const char *fg_hazard_verdict_name(const struct fg_hazard *hazard)
{
    static const char names[][16] = {
        [FG_SAFE] = "safe",
        [FG_UNKNOWN] = "unknown",
        [FG_WILL_ABORT] = "will-abort",
        [FG_UNSAFE] = "unsafe",
        [FG_CHILD_MAY_CRASH] = "child-may-crash",
    };
    const bool may_hang = hazard->verdict == FG_SAFE && hazard->census && hazard->census->is_armed;
    return may_hang ? fg_problem_names[FG_CHILD_MAY_HANG] : names[hazard->verdict];
}

void fg_hazard_write(const struct fg_hazard *hazard, struct fg_text *json)
{
    fg_json_string(json, "verdict", fg_hazard_verdict_name(hazard));
    fg_json_string(json, "problem", fg_problem_names[hazard->problem]);
    if (hazard->census)
        fg_census_write(hazard->census, json);
    fg_json_open(json, "fabric", '{');
    fg_fabric_write_libraries(json);
    fg_handlers_write(json);
    fg_devices_write(&hazard->devices, json);
    fg_json_close(json, '}');
}
