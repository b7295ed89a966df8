/* What the user reads on standard error, written in one piece. Hold the lock. */
#pragma once

#include "facts.h"

/* What is worth telling about a place that forks. It is kept, since a mishap may come later. */
struct fg_memo {
    struct fg_facts facts;
    struct fg_route route;
    char source[120]; /* the blamed line's text */
    char place[512];  /* "train.py:31 in main" */
};

void fg_message_diagnosis(enum fg_problem problem, const struct fg_memo *memo);

/* One line saying which cure was applied, and why. */
void fg_message_cure(enum fg_problem problem, const struct fg_memo *memo);

/* One line for a safe fork, for --verbose. */
void fg_message_safe(const struct fg_memo *memo);

/* One line about something other than a fork. */
void fg_message_line(const char *line);
