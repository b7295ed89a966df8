#include "verdict/fork_support.h"

#include <string.h>

#include "catalogue.h"
#include "verdict/dontfork.h"
#include "verdict/fabric.h"
#include "verdict/smaps.h"

static unsigned verbs_variable(const char *name)
{
    const char *value = fg_getenv(name);
    return !value ? 0 : FG_VARIABLE_VERBS | (strcmp(value, "0") ? FG_VARIABLE_RDMA_CORE : 0);
}

unsigned fg_fork_safe_variables(void)
{
    return verbs_variable("RDMAV_FORK_SAFE") | verbs_variable("IBV_FORK_SAFE") |
           (fg_env_is_true("FI_EFA_FORK_SAFE") ? FG_VARIABLE_EFA : 0) |
           (fg_getenv("CXI_FORK_SAFE") ? FG_VARIABLE_CXI : 0);
}

bool fg_huge_pages_are_requested(void)
{
    return fg_env_is_true("FI_EFA_USE_HUGE_PAGE") || fg_getenv("RDMAV_HUGEPAGES_SAFE");
}

static bool has_rdma_core_before(int release)
{
    const int loaded = fg_loaded_rdma_core_release();
    return loaded && loaded < release;
}

/* Whether libfabric would call ibv_fork_init. From 1.13.1 it does not if libibverbs says that fork
 * support is unneeded, which rdma-core 35 and newer do when the kernel reports copy-on-fork. */
static bool would_libfabric_ask(const struct fg_devices *devices)
{
    const struct fg_release release = fg_loaded_libfabric_release();
    const bool is_1_13_0 = release.number == FG_RELEASE(1, 13, 0) && !release.lacks_patch;
    return release.number >= FG_RELEASE(1, 13, 0) &&
           (!devices->kernel.is_reported || is_1_13_0 || has_rdma_core_before(35));
}

static bool did_libfabric_ask(const struct fg_marks *marks, const struct fg_devices *devices)
{
    if (!marks->is_verbs_watched)
        return would_libfabric_ask(devices);
    /* We see only the first caller of ibv_fork_init. If that was NCCL, libfabric may have called it
     * too, which matters only if libfabric has registered pages. */
    return marks->first == FG_CALLER_LIBFABRIC ||
           (marks->first == FG_CALLER_NCCL && marks->ever & FG_CALLER_LIBFABRIC &&
            would_libfabric_ask(devices));
}

static uint64_t causes_in_verbs(const struct fg_marks *marks, const struct fg_devices *devices)
{
    const unsigned variables = fg_fork_safe_variables();
    const uint64_t causes =
        FG_IF_MARKED | (marks->ever & FG_CALLER_NCCL ? FG_IF_MARKED_BY_NCCL : 0);
    if (variables & FG_VARIABLE_RDMA_CORE ||
        (variables & FG_VARIABLE_VERBS && has_rdma_core_before(40)))
        return causes | FG_IF_MARKED_BY_VARIABLE;
    if (variables & FG_VARIABLES_OF_LIBFABRIC && did_libfabric_ask(marks, devices))
        return causes |
               (variables & FG_VARIABLE_VERBS ? FG_IF_MARKED_BY_VARIABLE : FG_IF_MARKED_BY_EFA);
    return causes;
}

struct unseen_marks {
    enum fg_answer any;
    bool match_pinned; /* There are enough of them to be the registered pages. */
    bool may_be_nccls;
};

/* Reads smaps, for a library whose calls of madvise were not hooked from the start. */
static struct unseen_marks find_unseen_marks(const struct fg_devices *devices)
{
    /* The answer is cached: verbs fork support cannot be turned on once memory is registered, or
     * ever turned off. Not for libcxi, since we cannot tell whether it has registered any yet. */
    static struct unseen_marks marks = {.any = FG_CANNOT_TELL};
    if (marks.any == FG_CANNOT_TELL || devices->has_slingshot) {
        const struct fg_smaps_marks found = fg_smaps_find_marks(0, 0, devices->pinned_kib);
        marks = (struct unseen_marks){
            .any = found.any,
            .match_pinned = devices->pinned_kib > 0 && found.private_kib >= devices->pinned_kib,
            .may_be_nccls = found.any == FG_YES && fg_nccl_is_loaded(),
        };
    }
    return marks;
}

/* Any code can use MADV_DONTFORK, so these marks count as fork support only with other evidence. */
static void explain_unseen(const struct unseen_marks *unseen, const struct fg_marks *marks,
                           const struct fg_devices *devices, struct fg_fork_support *support)
{
    const uint64_t in_verbs = devices->pinned_kib > 0 ? causes_in_verbs(marks, devices) : 0;
    if (unseen->match_pinned || in_verbs & ~FG_IF_MARKED)
        support->conditions |= in_verbs;
    if (devices->has_slingshot && fg_fork_safe_variables() & FG_VARIABLE_CXI)
        support->conditions |= FG_IF_MARKED_BY_CXI;
    support->may_be_partial = !support->conditions;
    if (!support->conditions || unseen->may_be_nccls || marks->ever & FG_CALLER_NCCL)
        support->conditions |= FG_IF_MARKED_UNSEEN;
}

enum fg_answer fg_fork_support_read(const struct fg_devices *devices,
                                    struct fg_fork_support *support)
{
    const struct fg_marks marks = fg_dontfork_read();
    const bool has_verbs_marks = marks.current & ~FG_CALLER_LIBCXI;
    *support = (struct fg_fork_support){
        .conditions = (has_verbs_marks ? causes_in_verbs(&marks, devices) : 0) |
                      (marks.current & FG_CALLER_LIBCXI ? FG_IF_MARKED_BY_CXI : 0),
        .is_off_in_verbs = devices->has_verbs && marks.is_verbs_watched && !has_verbs_marks,
        .will_mark = marks.ever || fg_fork_safe_variables() & FG_VARIABLE_RDMA_CORE,
    };
    if (marks.current & ~FG_CALLER_NCCL)
        return FG_YES;

    const bool is_all_seen = (marks.is_verbs_watched || devices->pinned_kib <= 0) &&
                             (marks.is_cxi_watched || !devices->has_slingshot);
    if (!is_all_seen) {
        const struct unseen_marks unseen = find_unseen_marks(devices);
        if (unseen.any == FG_YES)
            explain_unseen(&unseen, &marks, devices, support);
        if (unseen.any == FG_YES || !marks.current)
            return unseen.any;
    }
    if (!marks.current)
        return FG_NO;
    support->conditions |= FG_IF_ONLY_NCCL_PAGES;
    support->may_be_partial = devices->hides_pinned;
    return FG_YES;
}
