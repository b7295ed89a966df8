#include "hazard.h"

#include <string.h>

#include "marks.h"
#include "probe.h"

/* What the release's source says, for when running the handler to find out would be unsafe. */
static enum fg_outlook infer(const struct fg_fabric_handler *handler)
{
    const int release = handler->release.number;
    if (handler->registration.parent || handler->registration.child)
        return FG_OUTLOOK_RETURNS; /* The aborting one always comes alone. */
    if (release < FG_RELEASE(1, 11, 0))
        return FG_OUTLOOK_UNKNOWN;
    if (release < FG_RELEASE(1, 13, 0))
        return fg_fork_switches() & FG_SWITCH_VERBS ? FG_OUTLOOK_RETURNS : FG_OUTLOOK_ABORTS;
    if (release < FG_RELEASE(1, 16, 0) ||
        (release == FG_RELEASE(1, 16, 0) && !handler->release.lacks_patch))
        return FG_OUTLOOK_ABORTS;
    /* From 1.16.1, fork support arms a handler that only empties the registration cache. */
    return handler->switches_at_start ? FG_OUTLOOK_RETURNS : FG_OUTLOOK_ABORTS;
}

static enum fg_outlook foresee(struct fg_fabric_handler *handler, bool may_probe)
{
    /* No release has a handler that lets one fork pass and aborts a later one. */
    if (handler->has_returned)
        return FG_OUTLOOK_RETURNS;

    const unsigned switches = fg_fork_switches();
    const bool is_current = handler->is_probed && handler->switches_at_probe == switches;
    if (!is_current) {
        if (!may_probe)
            return infer(handler);
        handler->probe_result = fg_probe(handler->registration.prepare);
        handler->switches_at_probe = switches;
        handler->is_probed = true;
    }
    return handler->probe_result == FG_OUTLOOK_UNKNOWN ? infer(handler) : handler->probe_result;
}

/* Returns whether every handler's outlook is known. */
static bool assess_handlers(struct fg_hazard *hazard, bool may_probe)
{
    bool is_certain = fg_handlers_are_all_known();
    for (int index = 0; hazard->armed >> index; index++) {
        if (!(hazard->armed & 1u << index))
            continue;
        struct fg_fabric_handler *handler = fg_fabric_handler(index);
        const enum fg_outlook outlook = foresee(handler, may_probe);
        if (outlook == FG_OUTLOOK_ABORTS)
            hazard->aborting |= (fg_handler_set)(1u << index);
        if (outlook == FG_OUTLOOK_ABORTS || !hazard->release.number)
            hazard->release = handler->release;
        is_certain &= outlook != FG_OUTLOOK_UNKNOWN;
    }
    return is_certain;
}

static void conclude(struct fg_hazard *hazard, enum fg_verdict verdict, enum fg_problem problem)
{
    hazard->verdict = verdict;
    hazard->problem = problem;
}

static void conclude_from_memory(struct fg_hazard *hazard)
{
    const struct fg_devices *devices = &hazard->devices;
    const bool has_fabric = fg_fabric_is_loaded(FG_LIBFABRIC) || fg_fabric_is_loaded(FG_LIBIBVERBS);
    const bool may_be_open =
        devices->any_open == FG_YES || (devices->any_open == FG_CANNOT_TELL && has_fabric);
    /* Only verbs is known to account for what it pins. */
    const bool is_accounted = !strstr(devices->names, "cxi") && !strstr(devices->names, "hfi");
    const bool is_copied =
        devices->copy_on_fork || (hazard->copies_ordinary_pages && devices->huge_kib == 0);

    if (!may_be_open || (devices->pinned_kib == 0 && (is_accounted || is_copied)))
        conclude(hazard, FG_SAFE, FG_NO_PROBLEM);
    else if (hazard->is_marked == FG_YES)
        conclude(hazard, FG_CHILD_MAY_CRASH, FG_CHILD_SEGFAULT);
    else if (devices->pinned_kib <= 0 || hazard->is_marked == FG_CANNOT_TELL)
        conclude(hazard, FG_UNKNOWN, FG_FORK_CORRUPTS_MEMORY);
    else if (is_copied)
        conclude(hazard, FG_SAFE, FG_NO_PROBLEM);
    else
        conclude(hazard, FG_UNSAFE, FG_FORK_CORRUPTS_MEMORY);
}

void fg_hazard_assess(struct fg_hazard *hazard, bool may_probe)
{
    if (fg_fabric_is_loaded(FG_LIBFABRIC))
        fg_handlers_adopt();

    *hazard = (struct fg_hazard){.armed = fg_handlers_armed()};
    fg_devices_read(&hazard->devices);
    if (hazard->devices.pinned_kib > 0)
        hazard->is_marked = fg_marks_are_made();
    /* From 5.9 Linux copies ordinary pinned pages, but it says so only from 5.13, with huge ones.
     */
    hazard->copies_ordinary_pages = hazard->devices.any_open != FG_NO &&
                                    !hazard->devices.copy_on_fork && fg_kernel_is_at_least(5, 9);
    const bool is_nothing_pinned =
        hazard->devices.any_open == FG_NO || hazard->devices.pinned_kib == 0;
    hazard->handlers_are_certain = assess_handlers(hazard, may_probe && is_nothing_pinned);

    conclude_from_memory(hazard);
    if (hazard->aborting)
        conclude(hazard, FG_WILL_ABORT, FG_EFA_FORK_ABORT);
    else if (!hazard->handlers_are_certain && hazard->verdict == FG_SAFE)
        conclude(hazard, FG_UNKNOWN, FG_EFA_FORK_ABORT);
}

bool fg_hazard_is_marked_by_efa(const struct fg_hazard *hazard)
{
    return hazard->is_marked == FG_YES && fg_fork_switches() == FG_SWITCH_EFA &&
           (hazard->is_assumed ? hazard->release : fg_loaded_libfabric_release()).number >=
               FG_RELEASE(1, 13, 0);
}

bool fg_hazard_is_false_alarm(const struct fg_hazard *hazard)
{
    return hazard->verdict == FG_WILL_ABORT &&
           (hazard->devices.any_open == FG_NO || hazard->devices.copy_on_fork);
}

bool fg_hazard_can_be_skipped(const struct fg_hazard *hazard)
{
    for (int index = 0; hazard->aborting >> index; index++) {
        /* Its partners would run without it, and undo what it had not done. */
        const struct fg_registration *registration = &fg_fabric_handler(index)->registration;
        if ((hazard->aborting & 1u << index) && (registration->parent || registration->child))
            return false;
    }
    return hazard->handlers_are_certain && fg_hazard_is_false_alarm(hazard) &&
           hazard->is_marked == FG_NO;
}

const char *fg_verdict_name(enum fg_verdict verdict)
{
    static const char *const names[] = {
        [FG_SAFE] = "safe",
        [FG_UNKNOWN] = "unknown",
        [FG_WILL_ABORT] = "will-abort",
        [FG_UNSAFE] = "unsafe",
        [FG_CHILD_MAY_CRASH] = "child-may-crash",
    };
    return names[verdict];
}

void fg_hazard_write(const struct fg_hazard *hazard, struct fg_text *json)
{
    fg_json_string(json, "verdict", fg_verdict_name(hazard->verdict));
    fg_json_string(json, "problem", fg_problem_names[hazard->problem]);
    fg_json_open(json, "fabric", '{');
    fg_fabric_write_libraries(json);
    fg_handlers_write(json);
    fg_devices_write(&hazard->devices, json);
    fg_json_close(json, '}');
}
