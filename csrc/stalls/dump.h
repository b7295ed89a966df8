/* Builds the records of a dump: where this process and its descendants are now. Hold the lock. */
#pragma once

#include "output/records.h"
#include "stacks/thread_dump.h"
#include "stalls/rules.h"

enum fg_dump_reason {
    FG_FOR_STALL,
    FG_FOR_REQUEST, /* from `forkguard stacks` or `forkguard run` */
    FG_UNPROMPTED,
    FG_FOR_IDLENESS,
    FG_FOR_STOP
};

struct fg_dump {
    const struct fg_detector *detector;
    enum fg_dump_reason reason;
    struct fg_response response; /* of a process that is not waiting */
};

/* FG_FULL starts a new dump. FG_BRIEF repeats the last one in a short form, for standard error. */
void fg_dump_write(const struct fg_dump *dump, enum fg_detail detail, fg_record_sink *sink);
/* Adds the calls, and all that they refer to. */
void fg_dump_write_log(struct fg_text *json);

/* The thread whose line is the rank's. */
pid_t fg_dump_thread(const struct fg_dump *dump);
const char *fg_doing_name(enum fg_doing doing);

/* Starts a record that identifies this process, so that it can be read without its file. */
struct fg_text *fg_watchdog_record_begin(const char *type);
