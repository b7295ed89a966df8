#include "message.h"

#include <errno.h>
#include <string.h>

#include "console.h"
#include "process.h"
#include "records.h"
#include "settings.h"

#define LABEL_WIDTH 9

static char buffer[16 * 1024];
static char scratch[FG_PATH_SIZE + 64];

static void start_line(struct fg_text *text)
{
    if (text->length)
        fg_text_add(text, "\n");
    fg_text_add(text, "forkguard");
    if (fg_process.place.rank >= 0) {
        fg_text_add(text, "[");
        fg_text_number(text, fg_process.place.rank);
        fg_text_add(text, "]");
    }
    fg_text_add(text, ": ");
}

static void start_labelled_line(struct fg_text *text, const char *label)
{
    start_line(text);
    fg_text_add(text, "  ");
    fg_text_add(text, label);
    fg_text_add_bytes(text, "         ", LABEL_WIDTH - strlen(label));
}

static void send(struct fg_text *text)
{
    fg_text_add(text, "\n");
    fg_console_write(text->data, text->length);
}

static bool applies(const struct fg_line *line, const struct fg_story *story)
{
    const struct fg_facts *facts = story->facts;
    if (line->problem != story->hazard->problem || (facts->conditions & line->when) != line->when ||
        (facts->conditions & line->unless))
        return false;
    for (const char *at = strchr(line->text, FG_BLANK); at; at = strchr(at + 2, FG_BLANK)) {
        if (!facts->values[at[1] - 'a'][0])
            return false;
    }
    return true;
}

static void add_filled(struct fg_text *text, const char *wording, const struct fg_facts *facts)
{
    for (; *wording; wording++) {
        if (*wording == FG_BLANK)
            fg_text_printable(text, facts->values[*++wording - 'a']);
        else
            fg_text_add_bytes(text, wording, 1);
    }
}

static void add_native_place(struct fg_text *text, const struct fg_native_stack *stack)
{
    const int own = fg_native_first_own_frame(stack);
    if (own < 0) {
        fg_text_add(text, "an unknown place");
        return;
    }
    const struct fg_native_frame *frame = &stack->frames[own];
    fg_text_printable(text, fg_object_name(&frame->object));
    fg_text_add(text, "+0x");
    fg_text_hex(text, frame->address - frame->object.base, 1);
    if (stack->symbols[own][0]) {
        fg_text_add(text, " in ");
        fg_text_printable(text, stack->symbols[own]);
    }
}

static void add_place(struct fg_text *text, const struct fg_blame *blame)
{
    if (!blame->where.file[0]) {
        add_native_place(text, &blame->native);
        return;
    }
    struct fg_text place = FG_TEXT(scratch);
    fg_frame_describe(&blame->where, &place);
    fg_text_printable(text, place.data);
    fg_text_add(text, " in ");
    fg_text_printable(text, blame->where.function);
}

static void add_headline(struct fg_text *text, const struct fg_story *story)
{
    for (const struct fg_line *line = fg_lines; line->text; line++) {
        if (!line->label && applies(line, story)) {
            add_filled(text, line->text, story->facts);
            break;
        }
    }
    fg_text_add(text, " (");
    fg_text_add(text, fg_problem_names[story->hazard->problem]);
    fg_text_add(text, "; ");
    if (fg_process.place.rank >= 0) {
        fg_text_add(text, "rank ");
        fg_text_number(text, fg_process.place.rank);
        fg_text_add(text, ", ");
    }
    fg_text_printable(text, fg_process.host);
    fg_text_add(text, ", pid ");
    fg_text_number(text, fg_process.pid);
    fg_text_add(text, ")");
}

static void add_advice(struct fg_text *text, const struct fg_story *story)
{
    const char *previous_label = "";
    for (const struct fg_line *line = fg_lines; line->text; line++) {
        if (!line->label || !applies(line, story))
            continue;
        start_labelled_line(text, strcmp(line->label, previous_label) == 0 ? "" : line->label);
        add_filled(text, line->text, story->facts);
        previous_label = line->label;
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

/* strerror may allocate and take the locale's lock. */
static const char *failure_in_words(int failure)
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
    case EMFILE:
    case ENFILE:
        return "no descriptor is free";
    default:
        return "writing failed";
    }
}

static void add_records_line(struct fg_text *text)
{
    if (!fg_settings.out[0])
        return;
    const int failure = fg_records_failure();
    start_labelled_line(text, "records");
    fg_text_add(text, failure ? "not kept in " : "forkguard report ");
    add_shell_word(text, fg_settings.out);
    if (failure) {
        fg_text_add(text, ": ");
        fg_text_add(text, failure_in_words(failure));
    }
}

void fg_message_diagnosis(const struct fg_story *story)
{
    struct fg_text text = FG_TEXT(buffer);
    start_line(&text);
    add_headline(&text, story);
    start_labelled_line(&text, "at");
    add_place(&text, story->blame);
    if (story->source[0]) {
        fg_text_add(&text, "    ");
        fg_text_printable(&text, story->source);
    }
    start_labelled_line(&text, "through");
    fg_text_printable(&text, story->route->text);
    add_advice(&text, story);
    add_records_line(&text);
    send(&text);
}

void fg_message_cure(const struct fg_story *story)
{
    struct fg_text text = FG_TEXT(buffer);
    start_line(&text);
    add_place(&text, story->blame);
    fg_text_add(&text, ": ");
    add_headline(&text, story);
    send(&text);
}

void fg_message_line(const char *line)
{
    struct fg_text text = FG_TEXT(buffer);
    start_line(&text);
    fg_text_printable(&text, line);
    send(&text);
}

void fg_message_safe(const struct fg_story *story)
{
    struct fg_text text = FG_TEXT(buffer);
    start_line(&text);
    fg_text_add(&text, "safe fork at ");
    add_place(&text, story->blame);
    fg_text_add(&text, ", through ");
    fg_text_printable(&text, story->route->text);
    send(&text);
}
