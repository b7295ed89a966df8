#include "verdict/assumption.h"

#include <string.h>

#include "base/settings.h"
#include "output/enter.h"
#include "output/records.h"
#include "stacks/blame.h"

static struct {
    char text[320];
    enum fg_verdict verdict;
    int python, release;
    bool open_mpi, device, efa, slingshot, copy_on_fork, copy_on_fork_unknown;
    bool is_from_2021, marks_no_pages;
} profile;

static struct {
    bool has_begun;
    unsigned variables;
    char origin[256]; /* "MPI_Init at train.py:3" */
} hazard;

static int field(const char *label)
{
    const int64_t number = fg_labelled_number(profile.text, label);
    return number > 0 && number <= INT32_MAX ? (int)number : 0;
}

void fg_assumption_set(const char *text)
{
    if (strcmp(text, profile.text) == 0)
        return;
    fg_copy(profile.text, sizeof profile.text, text);
    const char *name = strstr(profile.text, " name:");
    fg_settings.profile_name = name ? name + strlen(" name:") : NULL;
    profile.verdict = field("verdict:") <= FG_CHILD_MAY_CRASH ? field("verdict:") : FG_UNKNOWN;
    profile.python = field("python:");
    profile.release = field("libfabric:");
    profile.open_mpi = field("open_mpi:");
    profile.device = field("rdma_device:");
    profile.efa = field("efa:");
    profile.slingshot = field("slingshot:");
    profile.copy_on_fork = field("copy_on_fork:");
    profile.copy_on_fork_unknown = field("copy_on_fork_unknown:");
    profile.is_from_2021 = field("is_from_2021:");
    profile.marks_no_pages = field("marks_no_pages:");
    hazard.has_begun = false;
}

void fg_assumption_record(void)
{
    if (!fg_settings.profile_name)
        return;
    struct fg_text *json = fg_record_begin("assume");
    fg_json_string(json, "profile", fg_settings.profile_name);
    fg_json_string(json, "hazard_from", hazard.has_begun ? hazard.origin : NULL);
    fg_record_commit(json);
}

void fg_assumption_begin_hazard(const char *cause)
{
    if (!fg_settings.profile_name || hazard.has_begun || !fg_settings.is_enabled)
        return;
    FG_SCOPED const struct fg_held held = fg_enter();
    struct fg_blame *blame = fg_blame_now();
    struct fg_text origin = FG_TEXT(hazard.origin);
    fg_text_add(&origin, cause);
    if (blame->where.file[0]) {
        fg_text_add(&origin, " at ");
        fg_frame_describe(&blame->where, &origin);
    }
    hazard.variables = fg_fork_safe_variables();
    hazard.has_begun = true;
    fg_assumption_record();
}

static bool is_libfabric_from(int minor, int patch)
{
    return profile.release >= FG_RELEASE(1, minor, patch);
}

/* The "marked" conditions that the job's fork-safe variables would cause on the cluster. */
static uint64_t marks_by_variables(void)
{
    if (!profile.device || profile.marks_no_pages)
        return 0;
    if (profile.slingshot && hazard.variables & FG_VARIABLE_CXI && !profile.copy_on_fork)
        return FG_IF_MARKED_BY_CXI;
    if (profile.slingshot)
        return 0;

    const bool is_needless = profile.copy_on_fork && is_libfabric_from(13, 1);
    const bool is_read_by_efa = is_libfabric_from(13, 0) &&
                                (profile.verdict == FG_WILL_ABORT || (profile.efa && !is_needless));
    if (hazard.variables & (is_read_by_efa ? FG_VARIABLE_VERBS : FG_VARIABLE_RDMA_CORE))
        return FG_IF_MARKED | FG_IF_MARKED_BY_VARIABLE;
    return hazard.variables & FG_VARIABLE_EFA && is_read_by_efa ? FG_IF_MARKED | FG_IF_MARKED_BY_EFA
                                                                : 0;
}

static bool is_abort_switched_off(void)
{
    if (is_libfabric_from(13, 0))
        return hazard.variables & FG_VARIABLES_OF_LIBFABRIC;
    const bool aborts_at_start = profile.efa && is_libfabric_from(11, 1);
    return hazard.variables & FG_VARIABLE_VERBS && !aborts_at_start;
}

static enum fg_verdict verdict_with_variables(uint64_t marks)
{
    if (profile.verdict == FG_WILL_ABORT && !is_abort_switched_off())
        return FG_WILL_ABORT;
    if (marks)
        return FG_CHILD_MAY_CRASH;
    if (profile.verdict == FG_WILL_ABORT)
        return profile.device && !profile.copy_on_fork ? FG_UNSAFE : FG_SAFE;
    return profile.verdict;
}

void fg_assumption_apply(struct fg_hazard *real)
{
    if (!hazard.has_begun || (real->verdict != FG_SAFE && real->verdict != FG_UNKNOWN))
        return;
    const uint64_t marks = marks_by_variables();
    const enum fg_verdict verdict = verdict_with_variables(marks);
    if (verdict == FG_SAFE)
        return;
    const bool is_abort = verdict == FG_WILL_ABORT || (verdict == FG_UNKNOWN && !profile.device);
    const bool is_marked = verdict == FG_CHILD_MAY_CRASH;
    const uint64_t usual_marks = profile.slingshot ? FG_IF_MARKED_BY_CXI : FG_IF_MARKED;
    real->is_assumed = real->handlers_are_certain = true;
    real->verdict = verdict;
    real->problem = is_abort    ? FG_EFA_FORK_ABORT
                    : is_marked ? FG_CHILD_SEGFAULT
                                : FG_FORK_CORRUPTS_MEMORY;
    real->release = (struct fg_release){profile.release, false};
    real->is_marked = is_marked ? FG_YES : FG_NO;
    real->fork_support =
        (struct fg_fork_support){.conditions = is_marked ? marks | usual_marks : 0};
    real->devices = (struct fg_devices){
        .any_open = profile.device ? FG_YES : FG_NO,
        .pinned_kib = -1,
        .has_slingshot = profile.slingshot,
        .kernel = {.copies = profile.copy_on_fork           ? FG_YES
                             : profile.copy_on_fork_unknown ? FG_CANNOT_TELL
                                                            : FG_NO,
                   .is_reported = profile.copy_on_fork},
    };
    fg_copy(real->devices.names, sizeof real->devices.names,
            profile.device ? "an RDMA device" : "");
}

void fg_assumption_add_facts(struct fg_facts *facts)
{
    facts->conditions &=
        ~(FG_IF_OPEN_MPI | FG_IF_EFA | FG_IF_BEFORE_PYTHON_3_10 | FG_IF_BEFORE_PYTHON_3_8);
    fg_facts_set(facts, FG_IF_ASSUMED, true);
    fg_facts_set(facts, FG_IF_EFA_OF_2021, profile.is_from_2021);
    fg_facts_set(facts, FG_IF_OPEN_MPI, profile.open_mpi);
    fg_facts_set(facts, FG_IF_EFA, profile.efa);
    fg_facts_set(facts, FG_IF_BEFORE_PYTHON_3_10, profile.python < 10);
    fg_facts_set(facts, FG_IF_BEFORE_PYTHON_3_8, profile.python < 8);
    fg_facts_set_value(facts, FG_VALUE_PROFILE, fg_settings.profile_name);
    fg_facts_set_value(facts, FG_VALUE_HAZARD_FROM, hazard.origin);
}

int fg_assumed_python(void)
{
    return hazard.has_begun ? profile.python : 0;
}
