/* Where this process and its descendants are now, written to the records. Hold the lock. */
#pragma once

#include "stalls/activity.h"
#include "stalls/waiting.h"

struct fg_dump {
    int64_t stall, ask; /* that it answers, or -1 */
    int64_t now_ms;
    const struct fg_standing *standing;
    int64_t announced_group; /* the bell's */
    bool is_waiting;
    enum fg_activity activity; /* of a process that is not waiting */
    bool is_overdue;           /* It has been busy for longer than we are patient. */
};

void fg_dump_record(const struct fg_dump *dump);
/* The same, shorter, for standard error. "send" gets each record, in scratch. */
void fg_dump_briefly(const struct fg_dump *dump, void (*send)(const struct fg_text *record));

/* Starts a record that names this process, so that it can be read without its file. */
struct fg_text *fg_watch_record_begin(const char *type);
