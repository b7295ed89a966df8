/* What the user reads on standard error, written in one piece. Hold the lock. */
#pragma once

#include "facts.h"

/* One fork, as far as it is worth telling. */
struct fg_story {
    const struct fg_hazard *hazard;
    const struct fg_blame *blame;
    const struct fg_route *route;
    const struct fg_facts *facts;
    const char *source; /* the blamed line's text */
};

void fg_message_diagnosis(const struct fg_story *story);

/* One line saying which cure was applied, and why. */
void fg_message_cure(const struct fg_story *story);

/* One line about something other than a fork. */
void fg_message_line(const char *line);

/* One line for a safe fork, for --verbose. */
void fg_message_safe(const struct fg_story *story);
