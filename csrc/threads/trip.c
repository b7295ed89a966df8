#include "threads/trip.h"

#include <errno.h>
#include <fcntl.h>

#include "base/process.h"
#include "output/deduplication.h"
#include "output/live_directory.h"
#include "stacks/python/source_line.h"
#include "threads/runtimes.h"
#include "threads/starts.h"

#define COUNT_FILE "deadlocks"

/* A fork that also has a problem of the fabric's has conditions that say nothing of this one. */
#define FORK_CONDITIONS                                                                            \
    (FG_IF_INSTALLED | FG_IF_DATA_LOADER | FG_IF_WORKERS | FG_IF_SUBPROCESS | FG_IF_PROCESS_POOL)

const struct fg_site_details *fg_trip_describe(const struct fg_trip *trip)
{
    static struct fg_site_details details;
    if (!fg_peek(&details, (uintptr_t)trip->child->details, sizeof details))
        details = (struct fg_site_details){0};
    details.traceback = "";
    details.facts =
        (struct fg_facts){(details.facts.conditions & FORK_CONDITIONS) | trip->conditions, {{0}}};
    fg_start_add_facts(&trip->child->table->starts[trip->start], trip->threads, &details.facts);
    if (trip->runtime)
        fg_facts_set_value(&details.facts, FG_VALUE_RUNTIME, trip->runtime);
    fg_facts_set(&details.facts, FG_IF_UNDECIDED,
                 !fg_runtime_named(details.facts.values[FG_VALUE_RUNTIME]));

    details.child.pid = trip->child->pid;
    details.child.rank = trip->child->rank;
    struct fg_text place = FG_TEXT(details.child.at);
    fg_native_name(fg_blame_native_stack(trip->blame));
    fg_blame_describe(trip->blame, &place);
    fg_source_line(&trip->blame->where, details.child.source, sizeof details.child.source);
    return &details;
}

/* A pid would not do: it is reused, and ranks in namespaces of their own have the same ones. */
static int64_t id_of(const struct fg_inheritance *child)
{
    const uint64_t parts[] = {(uint64_t)child->pid, (uint64_t)child->rank,
                              (uint64_t)child->forked_ms, (uintptr_t)child->details};
    uint64_t hash = FG_HASH_START;
    for (size_t i = 0; i < FG_COUNT(parts); i++)
        hash = fg_hash_number(hash, parts[i]);
    return (int64_t)(hash >> 11); /* Any reader of JSON can hold 53 bits. */
}

static struct fg_text *begin_record(const char *type, const struct fg_inheritance *child)
{
    struct fg_text *json = fg_record_begin(type);
    fg_json_number(json, "format", FG_RECORD_FORMAT);
    fg_json_string(json, "host", fg_process.host);
    fg_json_number(json, "pid", child->pid);
    fg_json_number(json, "child", id_of(child));
    return json;
}

/* The fork's own record is in the parent's file, which a reader of this one may not have. */
static void write_fork(const struct fg_inheritance *child, struct fg_text *json)
{
    const size_t length = child->record_length - 1;
    fg_text_add(json, ",\"fork\":");
    if (length < fg_text_room(json) &&
        fg_peek(json->data + json->length, (uintptr_t)child->record, length))
        json->data[json->length += length] = '\0';
    else
        fg_text_add(json, "null");
}

struct fg_text *fg_trip_record(const struct fg_trip *trip, const struct fg_site_details *details)
{
    struct fg_text *json = begin_record("trip", trip->child);
    fg_json_string(json, "problem", fg_problem_names[trip->problem]);
    fg_json_bool(json, "has_timeout", trip->has_timeout);
    fg_facts_write(&details->facts, json);
    write_fork(trip->child, json);
    fg_json_open(json, "armed", '{');
    fg_start_write(&trip->child->table->starts[trip->start], json);
    fg_json_close(json, '}');
    fg_frame_write(&trip->blame->where, "where", json);
    fg_json_string(json, "source", details->child.source);
    fg_python_stack_write_inner(trip->blame->python_thread, FG_MAX_PYTHON_FRAMES, json);
    fg_native_write(&trip->blame->native, json);
    return json;
}

void fg_trip_print(enum fg_problem problem, const struct fg_site_details *details)
{
    const uint64_t key = fg_hash_string(
        fg_hash_string(fg_hash_number(FG_HASH_START, problem), details->at), details->child.at);
    if (!fg_dedup_is_new(key) || !fg_dedup_is_new_in_tree(key))
        return;
    if (details->facts.conditions & FG_IF_CURED)
        fg_message_cure(problem, details);
    else
        fg_message_diagnosis(problem, details);
}

static const char *claim_path(const struct fg_inheritance *child)
{
    char name[48];
    FG_FORMAT(name, "deadlock-%ld", id_of(child));
    return fg_live_path(name);
}

bool fg_deadlock_claim(const struct fg_inheritance *child)
{
    const char *path = claim_path(child);
    const int claim = path ? fg_open(path, O_WRONLY | O_CREAT | O_EXCL) : -1;
    if (claim < 0)
        return !path || errno != EEXIST;
    fg_close(claim);
    const int counter =
        fg_open(fg_live_path(COUNT_FILE), O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW);
    if (counter >= 0) {
        fg_write(counter, "\n", 1);
        fg_close(counter);
    }
    return true;
}

bool fg_deadlock_is_claimed(const struct fg_inheritance *child)
{
    const char *path = claim_path(child);
    return path && fg_exists(path);
}

struct fg_text *fg_deadlock_withdraw(const struct fg_inheritance *child)
{
    const char *path = claim_path(child);
    if (!path || syscall(SYS_unlinkat, AT_FDCWD, path, 0) != 0)
        return NULL;
    char line[96];
    FG_FORMAT(line, "the forked child %d has moved again, so it was not deadlocked", child->pid);
    fg_message_line(line);
    return begin_record("withdrawn", child);
}

int64_t fg_deadlock_claim_count(void)
{
    struct stat counter;
    const char *path = fg_live_path(COUNT_FILE);
    return path && fg_stat(path, &counter) ? counter.st_size : 0;
}
