/* Elides the string literals and comments of Python source, because people attach records to
 * public bug reports. The rules are those of forkguard/_util/masking/source.py. */
#pragma once

#include "base/text.h"

/* Appends only the last line of the source, but scans all of it: a literal may start on an
 * earlier line. The source must be as fg_source_file_read_python returns it. */
void fg_text_add_elided(struct fg_text *text, const char *source);
