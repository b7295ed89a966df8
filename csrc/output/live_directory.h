/* OUT/.live/RUN/: small files by which the processes of a running job find each other. */
#pragma once

/* The path of a file there, good until the next call. Makes the directories, private to the user.
 * NULL when no records are kept, or the directories cannot be made or are a stranger's.
 * Hold the lock. */
const char *fg_live_path(const char *name);
