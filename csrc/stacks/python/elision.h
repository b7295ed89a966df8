/* Elides the string literals and comments of Python source, by the rules of
 * forkguard/_util/masking/source.py: people attach records to public bug reports. */
#pragma once

#include "base/text.h"

/* Adds the last line of the source, whose lines end in "\n". The earlier ones are read because a
 * literal may have opened there. */
void fg_text_add_elided(struct fg_text *text, const char *source);
