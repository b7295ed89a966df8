/* Hides secrets in a line of source: people attach records to public bug reports. */
#pragma once

#include "text.h"

/* Adds the line. In each string literal, what follows a word such as "token", a URL's user or a
 * well-known token's prefix becomes three stars. */
void fg_text_add_masked(struct fg_text *text, const char *line);
