/* OUT/.live/RUN/: small files by which the processes of a running job find each other. */
#pragma once

/* The path of a file there, valid until the next call. Creates the directories, private to the
 * user. NULL if no records are kept, or if the directories cannot be created or are not trusted.
 * Hold the lock. */
const char *fg_live_path(const char *name);
