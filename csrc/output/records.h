/* This process's record file: JSON Lines, append-only, one write per line. Hold the lock.
 *
 * The file is opened for each line and closed again. A descriptor kept open could be closed and
 * reused by the job, and our bytes would then land in its files. */
#pragma once

#include "base/json.h"
#include "base/system.h"

#define FG_RECORD_FORMAT 1
#define FG_RECORD_PATH_SIZE (FG_PATH_SIZE + 256)

/* The next six need no lock, and write only to the text, so a vfork child may use them. */

/* Puts the directory into an empty text. False if there is none, or if it is not trusted. */
bool fg_records_directory(struct fg_text *path);
/* Adds the run's id, made safe for a file name. */
void fg_records_add_run(struct fg_text *path);
/* Adds "/RUN+", which lets a reader skip other runs' files: see forkguard/records/runs/names.py. */
void fg_records_begin_name(struct fg_text *path);
/* Adds "/RUN+HOST-". */
void fg_records_begin_host_name(struct fg_text *path);
/* Starts a record in the caller's text. */
void fg_record_open(struct fg_text *json, const char *type);
void fg_record_end(struct fg_text *json);

/* Starts a record in a shared buffer. */
struct fg_text *fg_record_begin(const char *type);
/* Ends the record and appends it to the file. False if it was not written. */
bool fg_record_commit(struct fg_text *json);
/* Ends a record and writes it somewhere, like fg_record_commit. */
typedef bool fg_record_sink(struct fg_text *record);
bool fg_records_append(const char *line, size_t length);

/* This process is the guarded command itself, so its ancestors are not recorded. */
void fg_records_mark_command(void);
/* The rest of the job descends from this process, unlike from a command after `forkguard env`. */
void fg_records_mark_root(void);
/* This process is the first of its rank, so a reader expects a record of its end. */
void fg_records_mark_rank(void);
/* Needs no lock. */
bool fg_records_are_of_rank(void);

/* Creates the file, so that the process counts as seen even if it never forks. A temporary file
 * lets `stacks` find the process, and is kept only if a record is added. */
void fg_records_create_file(bool is_temporary);

/* These two need no lock. In a new child, they answer for the parent until fg_enter. */
bool fg_records_are_kept(void);
bool fg_records_are_temporary(void);
void fg_records_remove_temporary(void);

/* Marks that a dangerous fork is missing from the file, so that no report calls the job clean. */
void fg_records_mark_loss(bool is_lost);

/* Later lines go to a new file: this is a new process, or the directory has changed. */
void fg_records_restart(void);

/* Increases with each new file. Lines written under an older value are not in the current file. */
unsigned fg_records_file_number(void);

/* Increases with each record. Needs no lock. */
unsigned fg_records_count(void);

/* The errno of the last append, or 0 if it worked. */
int fg_records_failure(void);
