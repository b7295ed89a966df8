#include "hooks/fork_failure.h"

#include "base/process.h"
#include "hooks/lifecycle.h"
#include "output/message.h"
#include "output/records.h"
#include "output/shared_counters.h"
#include "stacks/python/traceback.h"
#include "verdict/marks.h"
#include "verdict/shortage.h"

/* A job may retry a failing fork for ever. */
#define MAX_RECORDED 64

static struct fg_memo memo;

static void report(const struct fg_site *site, enum fg_problem problem)
{
    static int recorded;
    if (recorded < MAX_RECORDED) {
        recorded++;
        struct fg_text *json = fg_record_begin("mishap");
        fg_json_string(json, "problem", fg_problem_names[problem]);
        fg_json_number(json, "pid", fg_process.pid);
        fg_facts_write(&memo.facts, json);
        /* The fork's own record is in the parent's file, which a child's reader may not have. */
        fg_text_add(json, ",\"fork\":");
        fg_text_add_bytes(json, site->record, site->record_length - 1);
        fg_record_end(json);
        fg_records_append(json->data, json->length);
    }
    if (fg_family_is_first_to_tell(fg_hash_number(site->key, problem)))
        fg_message_diagnosis(problem, &memo);
}

void fg_fork_failure_segfault(const struct fg_site *site, uintptr_t address, pid_t parent)
{
    /* A handler of the job's that returns brings the same fault back. */
    static pid_t reported_by;
    const struct fg_held held = fg_enter();
    if (reported_by != fg_process.pid && fg_marks_cover(address, parent)) {
        reported_by = fg_process.pid;
        memo = *site->memo;
        struct fg_text text = FG_TEXT(memo.facts.values[FG_VALUE_ADDRESS]);
        fg_text_add(&text, "0x");
        fg_text_hex(&text, address, 1);
        fg_facts_set(&memo.facts, FG_IF_CRASHED, true);
        report(site, FG_CHILD_SEGFAULT);
    }
    fg_unlock(held);
}

void fg_fork_failure_no_memory(int site_number)
{
    const struct fg_held held = fg_enter();
    const struct fg_site *site = fg_site_numbered(site_number);
    if (site && site->memo) {
        struct fg_devices devices;
        fg_devices_read(&devices);
        memo = *site->memo;
        memo.traceback = fg_traceback(fg_blame_now()); /* The fork may have been a safe one. */
        fg_facts_add_fabric(&memo.facts, &devices);
        fg_shortage_explain(&devices, &memo.facts);
        report(site, FG_FORK_ENOMEM);
    }
    fg_unlock(held);
}
