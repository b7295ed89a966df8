#include "verdict/evidence.h"

#include <string.h>

#include "base/settings.h"
#include "stacks/python/interpreter.h"
#include "verdict/assumption.h"

static struct fg_text value(struct fg_facts *facts, enum fg_value name)
{
    return FG_TEXT(facts->values[name]);
}

static void describe_line(struct fg_facts *facts, enum fg_value name, const struct fg_frame *where)
{
    struct fg_text text = value(facts, name);
    if (where->file[0])
        fg_frame_describe(where, &text);
}

static void add_release(struct fg_facts *facts, struct fg_release release)
{
    struct fg_text text = value(facts, FG_VALUE_LIBFABRIC);
    fg_text_add(&text, release.number ? "libfabric " : "libfabric");
    fg_release_describe(release, &text);

    const int number = release.number;
    fg_facts_set(facts, FG_IF_BEFORE_1_13, number && number < FG_RELEASE(1, 13, 0));
    fg_facts_set(facts, FG_IF_FROM_1_13, number >= FG_RELEASE(1, 13, 0));
    fg_facts_set(facts, FG_IF_FROM_1_19, number >= FG_RELEASE(1, 19, 0));
    fg_facts_set(facts, FG_IF_ABORTS_ON_DOMAIN,
                 number >= FG_RELEASE(1, 11, 1) && number < FG_RELEASE(1, 13, 0));
}

static void add_origin(struct fg_facts *facts, enum fg_library library)
{
    const struct fg_origin *load = fg_fabric_load_origin(library);
    const struct fg_origin *arm = library == FG_LIBFABRIC ? fg_fabric_arm_origin() : load;
    if (!load->is_known)
        load = arm;

    describe_line(facts, load->predates_install ? FG_VALUE_INSTALLED_AT : FG_VALUE_LOADED_AT,
                  &load->where);
    if (!arm->predates_install)
        describe_line(facts, FG_VALUE_STARTED_AT, &arm->where);
    if (strcmp(facts->values[FG_VALUE_STARTED_AT], facts->values[FG_VALUE_LOADED_AT]) == 0)
        facts->values[FG_VALUE_STARTED_AT][0] = '\0';

    const char *loader = load->by ? load->by : arm->by;
    if (loader)
        fg_facts_set_value(facts, FG_VALUE_LOADER, loader);
    fg_facts_set(facts, FG_IF_KNOWN_LOADER, loader);
    fg_facts_set(facts, FG_IF_KNOWN_LOAD_LINE, facts->values[FG_VALUE_LOADED_AT][0]);
}

static void add_devices(struct fg_facts *facts, const struct fg_devices *devices)
{
    fg_facts_set_value(facts, FG_VALUE_DEVICES, devices->names);
    fg_facts_set(facts, FG_IF_NO_DEVICE, devices->any_open == FG_NO);
    fg_facts_set(facts, FG_IF_DEVICES_HIDDEN, devices->any_open == FG_CANNOT_TELL);
    fg_facts_set(facts, FG_IF_SLINGSHOT, devices->has_slingshot);
    fg_facts_set(facts, FG_IF_EFA, fg_devices_include_efa());

    const struct fg_copy_on_fork *kernel = &devices->kernel;
    const bool is_in_doubt = kernel->copies == FG_CANNOT_TELL;
    fg_facts_set(facts, FG_IF_COPY_ON_FORK, kernel->copies == FG_YES);
    fg_facts_set(facts, FG_IF_COPIES_ORDINARY_PAGES, kernel->copies_ordinary_pages);
    fg_facts_set(facts, FG_IF_COPY_ON_FORK_UNKNOWN, is_in_doubt);
    fg_facts_set(facts, FG_IF_OUT_OF_TREE_RDMA, is_in_doubt && kernel->is_reported);
}

static void add_route(struct fg_facts *facts, const struct fg_route *route)
{
    fg_facts_set(facts, FG_IF_DATA_LOADER, route->via_data_loader);
    fg_facts_set(facts, FG_IF_WORKERS, route->via_workers);
    fg_facts_set(facts, FG_IF_PROCESS_POOL, route->via_process_pool);
    fg_facts_set(facts, FG_IF_SUBPROCESS, route->via_subprocess);
    fg_facts_set(facts, FG_IF_BEFORE_PYTHON_3_10, fg_python.start && fg_python.minor < 10);
    fg_facts_set(facts, FG_IF_BEFORE_PYTHON_3_8, fg_python.start && fg_python.minor < 8);
}

static void describe_size(struct fg_facts *facts, enum fg_value name, int64_t kib)
{
    struct fg_text text = value(facts, name);
    if (kib > 0)
        fg_text_size(&text, kib);
}

static void add_memory(struct fg_facts *facts, const struct fg_hazard *hazard)
{
    if (hazard->problem == FG_FORK_CORRUPTS_MEMORY) {
        describe_size(facts, FG_VALUE_PINNED, hazard->devices.pinned_kib);
        describe_size(facts, FG_VALUE_HUGE_PAGES, hazard->devices.huge_kib);
        fg_facts_set(facts, FG_IF_NOTHING_PINNED,
                     hazard->devices.pinned_kib == 0 && !hazard->devices.hides_pinned);
    }
    fg_facts_set(facts, FG_IF_HUGE_PAGES_DEMANDED, fg_huge_pages_are_requested());
    facts->conditions |= hazard->fork_support.conditions;
}

void fg_evidence_add_fabric(struct fg_facts *facts, const struct fg_devices *devices)
{
    add_release(facts, fg_loaded_libfabric_release());
    add_devices(facts, devices);
}

void fg_evidence_collect(const struct fg_hazard *hazard, const struct fg_route *route,
                         struct fg_facts *facts)
{
    *facts = (struct fg_facts){0};
    fg_facts_set(facts, FG_IF_INSTALLED, !fg_settings.is_preloaded);
    if (route)
        add_route(facts, route);
    if (hazard->verdict == FG_SAFE)
        return;

    fg_facts_set(facts, FG_IF_UNDECIDED, hazard->verdict == FG_UNKNOWN);
    fg_facts_set(facts, FG_IF_FALSE_ALARM, fg_hazard_is_false_alarm(hazard));
    fg_facts_set(facts, FG_IF_SKIPPABLE, fg_hazard_can_be_skipped(hazard));
    fg_facts_set(facts, FG_IF_SPAWN_MODE, fg_settings.mode == FG_MODE_SPAWN);
    fg_facts_set(facts, FG_IF_FIX_MODE, fg_settings.mode == FG_MODE_FIX);
    fg_facts_set(facts, FG_IF_OPEN_MPI, fg_fabric_uses_open_mpi());
    add_release(facts, hazard->release.number ? hazard->release : fg_loaded_libfabric_release());
    const bool is_abort = hazard->problem == FG_EFA_FORK_ABORT;
    if (!hazard->is_assumed && (is_abort || !hazard->devices.has_slingshot))
        add_origin(facts, is_abort ? FG_LIBFABRIC : FG_LIBIBVERBS);
    add_devices(facts, &hazard->devices);
    add_memory(facts, hazard);
    if (hazard->is_assumed)
        fg_assumption_add_facts(facts);
}
