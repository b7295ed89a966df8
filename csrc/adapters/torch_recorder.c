#include "adapters/torch_recorder.h"

#include <linux/futex.h>
#include <string.h>
#include <time.h>
#include <unwind.h>

#include "loader/dynamic.h"
#include "output/enter.h"
#include "stalls/calls/groups.h"
#include "stalls/calls/log.h"
#include "stalls/own_thread.h"

#define DEADLINE_MS 1000
#define ENTRY_START "{\"collective_seq_id\":"

/* libstdc++'s std::string. C returns a struct of this size as C++ returns the string. */
struct string {
    char *data;
    size_t size;
    char local[16];
};

static struct source {
    const char *symbol, *backend;
    struct string (*dump)(bool with_entries, bool only_active);
    struct string text;
} sources[2];

static struct {
    pid_t pid;
    uintptr_t pthread;
    int asked, answered; /* futexes, which count requests */
    bool must_exit;
    void *escape[5];
} reader;

/* C cannot catch an exception. This handler takes any, once torch's frames have been cleaned up. */
static __attribute__((used)) _Unwind_Reason_Code catch_all(int version, _Unwind_Action actions)
{
    (void)version;
    if (actions & _UA_SEARCH_PHASE)
        return _URC_HANDLER_FOUND;
    __builtin_longjmp(reader.escape, 1);
}

static __attribute__((noinline)) void read_source(struct source *source)
{
    __asm__ volatile(".cfi_personality 0x1b, catch_all");
    source->text = source->dump(true, false);
}

static __attribute__((noinline)) void refresh(struct source *source)
{
    static void (*release)(void *memory);
    release = release ?: (void *)fg_lookup("_ZdlPv", false);
    if (source->text.size >= sizeof source->text.local && release)
        release(source->text.data);
    source->text.size = 0;
    if (source->dump && !__builtin_setjmp(reader.escape))
        read_source(source);
}

static void *run_reader(void *unused)
{
    fg_own_thread_set_name();
    for (int asked; !__atomic_load_n(&reader.must_exit, __ATOMIC_ACQUIRE);) {
        if ((asked = __atomic_load_n(&reader.asked, __ATOMIC_ACQUIRE)) == reader.answered) {
            syscall(SYS_futex, &reader.asked, FUTEX_WAIT_PRIVATE, asked, NULL);
            continue;
        }
        for (size_t i = 0; i < FG_COUNT(sources) && !reader.must_exit; i++)
            refresh(&sources[i]);
        __atomic_store_n(&reader.answered, asked, __ATOMIC_RELEASE);
        syscall(SYS_futex, &reader.answered, FUTEX_WAKE_PRIVATE, 1);
    }
    return unused;
}

static void wake_reader(void)
{
    __atomic_add_fetch(&reader.asked, 1, __ATOMIC_RELEASE);
    syscall(SYS_futex, &reader.asked, FUTEX_WAKE_PRIVATE, 1);
}

static bool is_reader_idle(void)
{
    return __atomic_load_n(&reader.answered, __ATOMIC_ACQUIRE) == reader.asked;
}

/* False if the reader is stuck, now or from an earlier request. */
static bool ask_reader(void)
{
    if (!reader.pthread || !is_reader_idle())
        return false;
    const int answered = reader.answered;
    wake_reader();
    syscall(SYS_futex, &reader.answered, FUTEX_WAIT_PRIVATE, answered,
            &(struct timespec){DEADLINE_MS / 1000, 0});
    return is_reader_idle();
}

/* One object of the recorder's JSON. Its keys are sorted, and it has no spaces. */
struct entry {
    const char *start, *end;
};

static const char *value_of(struct entry entry, const char *key)
{
    const char *found = memmem(entry.start, (size_t)(entry.end - entry.start), key, strlen(key));
    return found ? found + strlen(key) : "";
}

static void copy_value(struct entry entry, const char *key, char *into, size_t size)
{
    const char *value = value_of(entry, key);
    fg_text_add_bytes(&(struct fg_text){memset(into, 0, size), size, 0}, value,
                      strcspn(value, "\""));
}

static int64_t count_elements(struct entry entry)
{
    int64_t total = 0, product = 1;
    const char *at = value_of(entry, "\"input_sizes\":[");
    for (; *at && *at != '"'; at++) {
        if (*at >= '0' && *at <= '9')
            product *= fg_parse_number(at, &at);
        total += *at == ']' && at[-1] != ']' ? product : 0;
        product = *at == '[' ? 1 : product;
    }
    return total;
}

uint64_t fg_torch_recorder_key(const char *backend, const char *group_name)
{
    return fg_hash_string(fg_hash_string(FG_HASH_START, backend), group_name);
}

static struct fg_group *group_of(const struct source *source, struct entry entry)
{
    char name[128];
    copy_value(entry, "\"process_group\":[\"", name, sizeof name);
    struct fg_group *group =
        fg_group_with_recorder_key(fg_torch_recorder_key(source->backend, name));
    char time_us[17]; /* Without its last three digits, the time fits the parser. */
    copy_value(entry, "\"time_created_ns\":", time_us, sizeof time_us);
    return group && fg_parse_number(time_us, NULL) >= group->created_us ? group : NULL;
}

static bool is_done(struct entry entry)
{
    return fg_starts_with(value_of(entry, "\"retired\":"), "true") ||
           fg_starts_with(value_of(entry, "\"state\":"), "\"completed");
}

/* Messages are left to the hooks: a batched one never reads as done, even in a healthy job. */
static bool is_collective(struct entry entry)
{
    return fg_starts_with(value_of(entry, "\"is_p2p\":"), "false") &&
           !fg_starts_with(value_of(entry, "\"profiling_name\":"), "\"nccl:coalesced");
}

static void write_entry(const struct fg_group *group, struct entry entry, struct fg_text *json)
{
    char name[64], type[24];
    copy_value(entry, "\"profiling_name\":\"", name, sizeof name);
    copy_value(entry, "\"input_dtypes\":[\"", type, sizeof type);
    const struct fg_call call = {.name = name,
                                 .type = type[0] ? type : NULL,
                                 .group = group->id,
                                 .number = fg_parse_number(value_of(entry, ENTRY_START), NULL),
                                 .count = count_elements(entry),
                                 .peer = -1,
                                 .state = is_done(entry) ? FG_DONE : FG_ENQUEUED};
    fg_call_write_row(&call, json);
}

static bool next_entry(const struct string *text, struct entry *entry)
{
    const char *end = text->data + text->size, *from = entry->end ?: text->data;
    entry->start = memmem(from, (size_t)(end - from), ENTRY_START, strlen(ENTRY_START));
    if (entry->start)
        entry->end = memchr(entry->start, '}', (size_t)(end - entry->start)) ?: end;
    return entry->start;
}

/* Writes the newest entries and the oldest unfinished ones, and updates each group's count. */
static void write_source(const struct source *source, size_t count, struct fg_text *json)
{
    size_t left = 0, unfinished = 0;
    for (struct entry entry = {0}; next_entry(&source->text, &entry);)
        left++;
    for (struct entry entry = {0}; next_entry(&source->text, &entry); left--) {
        struct fg_group *group = is_collective(entry) ? group_of(source, entry) : NULL;
        if (!group)
            continue;
        const int64_t number = fg_parse_number(value_of(entry, ENTRY_START), NULL);
        group->calls = number > group->calls ? number : group->calls;
        if (left <= count || (!is_done(entry) && unfinished++ < count))
            write_entry(group, entry, json);
    }
}

static void write_calls(size_t count, struct fg_text *json)
{
    if (!ask_reader())
        return;
    fg_json_open(json, "recorded_calls", '[');
    for (size_t i = 0; i < FG_COUNT(sources); i++) {
        if (sources[i].text.size >= sizeof sources[i].text.local)
            write_source(&sources[i], count, json);
    }
    fg_json_close(json, ']');
}

static void start_reader(void)
{
    sources[0] = (struct source){"_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb", .backend = "nccl"};
    sources[1] = (struct source){"_ZN4c10d18dump_fr_trace_jsonB5cxx11Ebb", .backend = "gloo"};
    for (size_t i = 0; i < FG_COUNT(sources); i++)
        sources[i].dump = (void *)fg_lookup(sources[i].symbol, false);
    reader = (typeof(reader)){.pid = fg_pid()};
    if ((sources[0].dump || sources[1].dump) && fg_own_thread_create(&reader.pthread, run_reader))
        fg_write_recorded_calls = write_calls;
}

void fg_torch_recorder_follow(bool has_groups)
{
    const bool is_running = reader.pid == fg_pid() && reader.pthread;
    if (has_groups && !is_running)
        start_reader();
    if (has_groups || !is_running)
        return;
    /* The watchdog asks only while it holds the lock. A reader that is stuck is left behind. */
    const struct fg_held held = fg_enter();
    const uintptr_t pthread = is_reader_idle() ? reader.pthread : 0;
    reader.pthread = pthread ? 0 : reader.pthread;
    fg_unlock(&held);
    if (!pthread)
        return;
    __atomic_store_n(&reader.must_exit, true, __ATOMIC_RELEASE);
    wake_reader();
    fg_own_thread_join(pthread);
}
