#include "verdict/enomem.h"

static char memory[8192], process[8192];

static bool note_if_short(struct fg_facts *facts, uint64_t condition, int64_t wanted_kib,
                          int64_t left_kib)
{
    if (wanted_kib <= 0 || wanted_kib <= left_kib)
        return false;
    struct fg_text text = FG_TEXT(facts->values[FG_VALUE_SHORTAGE]);
    fg_text_size(&text, wanted_kib);
    fg_text_add(&text, " is needed and ");
    fg_text_size(&text, left_kib > 0 ? left_kib : 0);
    fg_text_add(&text, " is available");
    fg_facts_set(facts, condition, true);
    return true;
}

/* The kernel checks this first, mapping by mapping, before it copies any page. */
static bool explain_by_overcommit(struct fg_facts *facts)
{
    enum {
        HEURISTIC = '0',
        STRICT = '2'
    };
    char policy[4];
    fg_read_file("/proc/sys/vm/overcommit_memory", policy, sizeof policy);
    const int64_t huge = fg_labelled_number(process, "\nHugetlbPages:");
    const int64_t wanted = fg_labelled_number(process, "\nVmData:") - (huge > 0 ? huge : 0);

    if (policy[0] == STRICT) {
        /* The kernel reserves up to 128 MiB for the user's other processes, and 8 MiB for root. */
        const int64_t size = fg_labelled_number(process, "\nVmSize:");
        const int64_t reserve = (size / 32 < 131072 ? size / 32 : 131072) + 8192;
        const int64_t left = fg_labelled_number(memory, "\nCommitLimit:") -
                             fg_labelled_number(memory, "\nCommitted_AS:") - reserve;
        return note_if_short(facts, FG_IF_OVERCOMMIT, wanted, left);
    }
    /* Before Linux 5.2 the heuristic used free memory; since then it uses total memory. */
    const bool counts_all = fg_kernel_is_at_least(5, 2);
    const int64_t left = fg_labelled_number(memory, counts_all ? "MemTotal:" : "\nMemAvailable:") +
                         fg_labelled_number(memory, counts_all ? "\nSwapTotal:" : "\nSwapFree:");
    return policy[0] == HEURISTIC && note_if_short(facts, FG_IF_OVERCOMMIT, wanted, left);
}

static bool explain_by_huge_pages(const struct fg_devices *devices, struct fg_facts *facts)
{
    const int64_t wanted =
        devices->huge_kib < devices->pinned_kib ? devices->huge_kib : devices->pinned_kib;
    const int64_t pages = fg_labelled_number(memory, "\nHugePages_Free:") -
                          fg_labelled_number(memory, "\nHugePages_Rsvd:");
    return devices->kernel.copies == FG_YES &&
           note_if_short(facts, FG_IF_HUGE_PAGES_SHORT, wanted,
                         pages * fg_labelled_number(memory, "\nHugepagesize:"));
}

void fg_enomem_explain(const struct fg_devices *devices, struct fg_facts *facts)
{
    if (fg_read_file("/proc/meminfo", memory, sizeof memory) &&
        fg_read_file("/proc/self/status", process, sizeof process) &&
        !explain_by_huge_pages(devices, facts))
        explain_by_overcommit(facts);
}
