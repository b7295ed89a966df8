#include "hooks/fork_failure.h"

#include "base/process.h"
#include "output/deduplication.h"
#include "output/enter.h"
#include "output/message.h"
#include "output/records.h"
#include "stacks/python/traceback.h"
#include "verdict/dontfork.h"
#include "verdict/enomem.h"
#include "verdict/evidence.h"

/* A job may retry a failing fork for ever. */
#define MAX_RECORDED 64

static struct fg_site_details details;

static void report(const struct fg_site *site, enum fg_problem problem)
{
    static int recorded;
    if (recorded < MAX_RECORDED) {
        recorded++;
        struct fg_text *json = fg_record_begin("mishap");
        fg_json_string(json, "problem", fg_problem_names[problem]);
        fg_json_number(json, "pid", fg_process.pid);
        fg_facts_write(&details.facts, json);
        /* The fork's own record is in the parent's file, which a child's reader may not have. */
        fg_text_add(json, ",\"fork\":");
        fg_text_add_bytes(json, site->record, site->record_length - 1);
        fg_record_commit(json);
    }
    if (fg_dedup_is_new_in_tree(fg_hash_number(site->key, problem)))
        fg_message_diagnosis(problem, &details);
}

void fg_fork_failure_segfault(const struct fg_site *site, uintptr_t address, pid_t parent)
{
    /* If the job's handler returns, the same fault happens again. Report it once. */
    static pid_t reported_by;
    FG_SCOPED const struct fg_held held = fg_enter();
    if (reported_by != fg_process.pid && fg_dontfork_covers(address, parent)) {
        reported_by = fg_process.pid;
        details = *site->details;
        FG_FORMAT(details.facts.values[FG_VALUE_ADDRESS], "0x%lx", address);
        fg_facts_set(&details.facts, FG_IF_CRASHED, true);
        report(site, FG_CHILD_SEGFAULT);
    }
}

void fg_fork_failure_no_memory(int site_number)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    const struct fg_site *site = fg_site_numbered(site_number);
    if (site && site->details) {
        struct fg_devices devices;
        fg_devices_read(&devices);
        details = *site->details;
        details.traceback = fg_traceback(fg_blame_now()); /* A safe fork's site has no traceback. */
        fg_evidence_add_fabric(&details.facts, &devices);
        fg_enomem_explain(&devices, &details.facts);
        report(site, FG_FORK_ENOMEM);
    }
}
