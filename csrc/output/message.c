#include "output/message.h"

#include <errno.h>
#include <string.h>

#include "base/process.h"
#include "base/settings.h"
#include "output/console.h"
#include "output/on_finding.h"
#include "output/records.h"
#include "output/trusted_paths.h"

#define LABEL_WIDTH 9

static char scratch[FG_PATH_SIZE + 64];

void fg_message_next_line(struct fg_text *text, const char *label)
{
    const int rank = fg_process.place.rank;
    fg_text_add(text, text->length ? "\n" : "");
    fg_text_format(text, rank >= 0 ? "forkguard[%d]: " : "forkguard: ", rank);
    if (label) {
        fg_text_format(text, "  %s", label);
        fg_text_add_bytes(text, "         ", LABEL_WIDTH - strlen(label));
    }
}

struct fg_text fg_message_begin(const char *label)
{
    static char buffer[32 * 1024];
    struct fg_text text = FG_TEXT(buffer);
    fg_message_next_line(&text, label);
    return text;
}

static void send(struct fg_text *text, bool is_fatal)
{
    fg_text_add(text, "\n");
    (is_fatal ? fg_console_write_fatal : fg_console_write)(text->data, text->length);
}

void fg_message_send(struct fg_text *text)
{
    send(text, false);
}

/* A setting is "NAME", for any value but 0, or "NAME=PART" for a value that contains PART. */
static bool is_any_set(const char *settings)
{
    for (char name[96]; fg_next_word(&settings, name, sizeof name);) {
        char *part = strchr(name, '=');
        if (part)
            *part++ = '\0';
        const char *value = fg_getenv(name);
        if (value && (part ? strstr(value, part) != NULL : strcmp(value, "0") != 0))
            return true;
    }
    return false;
}

static bool applies(const struct fg_line *line, enum fg_problem problem,
                    const struct fg_facts *facts)
{
    if (line->problem != problem || (facts->conditions & line->when) != line->when ||
        (facts->conditions & line->unless) ||
        (line->runtime && strcmp(fg_wording + line->runtime, facts->values[FG_VALUE_RUNTIME]) != 0))
        return false;
    for (const char *at = strchr(fg_wording + line->text, FG_PLACEHOLDER); at;
         at = strchr(at + 2, FG_PLACEHOLDER)) {
        if (!facts->values[at[1] - 'a'][0])
            return false;
    }
    return true;
}

static void add_filled(struct fg_text *text, const char *wording, const struct fg_facts *facts)
{
    for (; *wording; wording++) {
        if (*wording == FG_PLACEHOLDER)
            fg_text_printable(text, facts->values[*++wording - 'a']);
        else
            fg_text_add_bytes(text, wording, 1);
    }
}

static void add_identity_of(struct fg_text *text, const char *problem, int rank, pid_t pid)
{
    fg_text_format(text, " (%s; ", problem);
    if (rank >= 0)
        fg_text_format(text, "rank %d, ", rank);
    fg_text_printable(text, fg_process.host);
    fg_text_format(text, ", pid %d)", pid);
}

void fg_message_add_identity(struct fg_text *text, const char *problem)
{
    add_identity_of(text, problem, fg_process.place.rank, fg_process.pid);
}

static void add_headline(struct fg_text *text, enum fg_problem problem,
                         const struct fg_site_details *details)
{
    for (const struct fg_line *line = fg_lines; line->problem; line++) {
        if (!line->label && applies(line, problem, &details->facts)) {
            add_filled(text, fg_wording + line->text, &details->facts);
            break;
        }
    }
    if (details->child.pid)
        add_identity_of(text, fg_problem_names[problem], details->child.rank, details->child.pid);
    else
        fg_message_add_identity(text, fg_problem_names[problem]);

    /* `explain` reads the outcome from these words, so that the headline can be reworded. */
    static const uint64_t outcomes[] = {FG_IF_CURED,   FG_IF_REFUSED,   FG_IF_ABORTED,
                                        FG_IF_CRASHED, FG_IF_UNDECIDED, FG_IF_ASSUMED};
    for (size_t i = 0; i < FG_COUNT(outcomes); i++) {
        if (details->facts.conditions & outcomes[i])
            fg_text_format(text, ", %s", fg_condition_names[__builtin_ctzll(outcomes[i])]);
    }
}

void fg_message_add_advice(struct fg_text *text, enum fg_problem problem,
                           const struct fg_facts *facts)
{
    uint32_t previous_label = 0;
    for (const struct fg_line *line = fg_lines; line->problem; line++) {
        if (!line->label || !applies(line, problem, facts) ||
            (line->tried && !is_any_set(fg_wording + line->tried)))
            continue;
        fg_message_next_line(text, line->label == previous_label ? "" : fg_wording + line->label);
        add_filled(text, fg_wording + line->text, facts);
        previous_label = line->label;
    }
}

/* Outermost first, as Python prints it. */
static void add_stack(struct fg_text *text, const struct fg_site_details *details)
{
    const char *lines = details->traceback, *label = "stack";
    for (size_t end = strlen(lines); end; label = "") {
        const char *before = memrchr(lines, '\n', end - 1);
        const size_t start = before ? (size_t)(before + 1 - lines) : 0;
        fg_message_next_line(text, label);
        fg_text_add_bytes(text, lines + start, end - 1 - start);
        end = start;
    }
}

static void add_shell_word(struct fg_text *text, const char *word)
{
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./";
    const bool needs_quotes = word[strspn(word, plain)] != '\0';
    struct fg_text quoted = FG_TEXT(scratch);
    fg_text_add(&quoted, needs_quotes ? "'" : "");
    for (; *word; word++)
        fg_text_add_bytes(&quoted, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
    fg_text_add(&quoted, needs_quotes ? "'" : "");
    fg_text_printable(text, quoted.data);
}

/* Not strerror, which may allocate and take the locale's lock. */
static const char *describe_errno(int failure)
{
    switch (failure) {
    case ENOENT:
        return "it does not exist";
    case EACCES:
    case EPERM:
    case EROFS:
        return "it is read-only";
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
        return "there is no room";
    case FG_UNTRUSTED:
        return "it belongs to another user";
    case EMFILE:
    case ENFILE:
        return "no descriptor is free";
    default:
        return "writing failed";
    }
}

void fg_message_add_records_line(struct fg_text *text)
{
    if (!fg_settings.out[0])
        return;
    const int failure = fg_records_failure();
    fg_message_next_line(text, "records");
    fg_text_add(text, failure ? "not kept in " : "forkguard report ");
    add_shell_word(text, fg_settings.out);
    if (failure)
        fg_text_format(text, ": %s", describe_errno(failure));
}

static bool is_fatal(enum fg_problem problem, uint64_t conditions)
{
    const bool is_happening = !(conditions & (FG_IF_REFUSED | FG_IF_UNDECIDED | FG_IF_ASSUMED));
    return conditions & (FG_IF_ABORTED | FG_IF_CRASHED) ||
           (is_happening && (problem == FG_EFA_FORK_ABORT || problem == FG_EXEC_AFTER_MPI_INIT));
}

static void add_place(struct fg_text *text, const char *label, const char *at, const char *source)
{
    fg_message_next_line(text, label);
    fg_text_printable(text, at);
    if (source[0]) {
        fg_text_add(text, "    ");
        fg_text_printable(text, source);
    }
}

static void request_hook(enum fg_problem problem, const struct fg_site_details *details)
{
    const uint64_t outcome =
        details->facts.conditions & (FG_IF_CURED | FG_IF_REFUSED | FG_IF_CRASHED | FG_IF_UNDECIDED);
    const uint64_t kind = fg_hash_number(fg_hash_number(FG_HASH_START, problem), outcome);
    fg_message_request_hook(fg_hash_string(kind, details->at));
}

void fg_message_request_hook(uint64_t key)
{
    if (!fg_on_finding_request(key))
        fg_message_line(
            "cannot run the on-finding command: no Python 3.8 or newer could be started");
}

void fg_message_diagnosis(enum fg_problem problem, const struct fg_site_details *details)
{
    struct fg_text text = fg_message_begin(NULL);
    add_headline(&text, problem, details);
    add_place(&text, "at", details->at, details->source);
    const bool is_unnamed = fg_process.place.rank < 0 && !details->child.pid;
    const char *worker = is_unnamed ? fg_ray_worker_name() : NULL;
    if (worker)
        add_place(&text, "worker", worker, "");
    fg_message_next_line(&text, "through");
    fg_text_printable(&text, details->route.text);
    add_stack(&text, details);
    if (details->child.pid)
        add_place(&text, "child", details->child.at, details->child.source);
    fg_message_add_advice(&text, problem, &details->facts);
    fg_message_add_records_line(&text);
    const bool ends_process = is_fatal(problem, details->facts.conditions);
    send(&text, ends_process);
    request_hook(problem, details);
    if (ends_process)
        fg_on_finding_await_last();
}

void fg_message_cure(enum fg_problem problem, const struct fg_site_details *details)
{
    struct fg_text text = fg_message_begin(NULL);
    fg_text_printable(&text, details->at);
    fg_text_add(&text, ": ");
    add_headline(&text, problem, details);
    if (fg_settings_unfold_stacks())
        add_stack(&text, details);
    fg_message_send(&text);
    request_hook(problem, details);
}

void fg_message_line(const char *line)
{
    struct fg_text text = fg_message_begin(NULL);
    fg_text_printable(&text, line);
    fg_message_send(&text);
}

struct fg_text fg_message_begin_harmless(const char *verdict, const struct fg_site_details *details)
{
    struct fg_text text = fg_message_begin(NULL);
    fg_text_format(&text, "%s fork at ", verdict);
    fg_text_printable(&text, details->at);
    fg_text_add(&text, ", through ");
    fg_text_printable(&text, details->route.text);
    add_stack(&text, details);
    return text;
}
