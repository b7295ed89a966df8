/* This process's record file: JSON Lines, append-only, one write a line. Hold the lock.
 *
 * The file is opened for each line and closed again. A descriptor kept open could be closed and
 * reused by the job, and our bytes would then land in its files. */
#pragma once

#include "json.h"

#define FG_RECORD_FORMAT 1

/* Starts a record in a text of the caller's. This one needs no lock. */
void fg_record_open(struct fg_text *json, const char *type);

/* Starts a record in shared scratch; fg_record_end closes it. */
struct fg_text *fg_record_begin(const char *type);
void fg_record_end(struct fg_text *json);

bool fg_records_append(const char *line, size_t length);

/* Creates the file, so that the process counts as seen even if it never forks. */
void fg_records_announce(void);

/* Says whether a dangerous fork is missing from the file, lest the report call the job clean. */
void fg_records_mark_loss(bool is_lost);

/* Later lines go to a new file: this is a new process, or the directory has changed. */
void fg_records_restart(void);

/* Rises whenever a file is begun. Lines written under an older value are not in today's file. */
unsigned fg_records_file_number(void);

/* The errno of the last append, or 0 if it worked. */
int fg_records_failure(void);
