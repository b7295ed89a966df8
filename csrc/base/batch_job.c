#include "base/batch_job.h"

#include <string.h>

#include "base/system.h"
#include "launchers.h"

#define MAX_LENGTH 100

/* The rows are in forkguard/_util/launchers.py. */
static const struct {
    char marker[20], variables[40];
} schedulers[] = {FG_SCHEDULER_ROWS};

static void join_values(const char *variables, struct fg_text *id)
{
    for (char name[32]; fg_next_word(&variables, name, sizeof name);) {
        const char *value = fg_getenv(name);
        if (value && *value)
            fg_text_format(id, "%s%s", id->length ? "." : "", value);
    }
}

const char *fg_batch_job(void)
{
    static char whole[512];
    static const char *id;
    if (id)
        return id;
    struct fg_text text = FG_TEXT(whole);
    for (size_t i = 0; i < FG_COUNT(schedulers) && !text.length; i++) {
        if (*(fg_getenv(schedulers[i].marker) ?: ""))
            join_values(schedulers[i].variables, &text);
    }
    for (char *slash = whole; (slash = strchr(slash, '/'));)
        *slash = '_';
    return id = whole + (text.length > MAX_LENGTH ? text.length - MAX_LENGTH : 0);
}

void fg_text_add_run_id(struct fg_text *text, const char *id)
{
    for (; *id; id++) {
        const char lower = *id | 32;
        const bool is_plain = (lower >= 'a' && lower <= 'z') || strchr("0123456789-", *id);
        fg_text_add_bytes(text, is_plain ? id : "_", 1);
    }
}
