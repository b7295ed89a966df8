/* The shim's messages on standard error. Hold the lock. */
#pragma once

#include "output/facts.h"
#include "stacks/blame.h"

/* What a message says about a fork site. The site keeps a copy, in case a later fork fails. */
struct fg_site_details {
    struct fg_facts facts;
    struct fg_route route;
    char source[120];      /* the text of the user's line */
    char at[512];          /* "train.py:31 in main" */
    const char *traceback; /* from fg_traceback; empty for a fork that prints no message */
    struct {
        pid_t pid; /* 0 unless the message is about what a child did after the fork */
        int rank;
        char source[120], at[512];
    } child;
};

void fg_message_diagnosis(enum fg_problem problem, const struct fg_site_details *details);

/* One line saying which cure was applied, and why; with -v, the stack too. */
void fg_message_cure(enum fg_problem problem, const struct fg_site_details *details);

/* One line and the stack, for -v. The caller may add advice, and sends it. */
struct fg_text fg_message_begin_harmless(const char *verdict,
                                         const struct fg_site_details *details);
void fg_message_add_advice(struct fg_text *text, enum fg_problem problem,
                           const struct fg_facts *facts);

/* One line about something other than a fork. */
void fg_message_line(const char *line);

/* For building a message that is not in the catalogue. A NULL label starts a headline. */
struct fg_text fg_message_begin(const char *label);
void fg_message_next_line(struct fg_text *text, const char *label);
/* " (stall; rank 1, node7, pid 4121)" */
void fg_message_add_identity(struct fg_text *text, const char *problem);
void fg_message_add_records_line(struct fg_text *text);
void fg_message_send(struct fg_text *text);

/* For --on-finding. A diagnosis and a cure do this themselves. */
void fg_message_request_hook(uint64_t key);
