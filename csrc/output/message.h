/* What the user reads on standard error. Hold the lock. */
#pragma once

#include "verdict/facts.h"

/* What is worth telling about a place that forks. It is kept, since a mishap may come later. */
struct fg_memo {
    struct fg_facts facts;
    struct fg_route route;
    char source[120];      /* the blamed line's text */
    char place[512];       /* "train.py:31 in main" */
    const char *traceback; /* as fg_traceback gives it; empty for a fork that is not told of */
};

void fg_message_diagnosis(enum fg_problem problem, const struct fg_memo *memo);

/* One line saying which cure was applied, and why; with -v, the stack too. */
void fg_message_cure(enum fg_problem problem, const struct fg_memo *memo);

/* One line and the stack, for -v. */
void fg_message_safe(const struct fg_memo *memo);

/* One line about something other than a fork. */
void fg_message_line(const char *line);

/* The pieces, for a message that the catalogue does not word. A NULL label starts a headline. */
struct fg_text fg_message_begin(void);
void fg_message_next_line(struct fg_text *text, const char *label);
/* " (stall; rank 1, node7, pid 4121)" */
void fg_message_add_identity(struct fg_text *text, const char *problem);
void fg_message_add_records_line(struct fg_text *text);
void fg_message_send(struct fg_text *text);
