/* Signal handlers of ours that run before the job's own. The job may install its handlers later, so
 * sigaction and signal are wrapped to keep ours first and hidden. Needs no lock. */
#pragma once

#include <signal.h>
#include <stdbool.h>

typedef void fg_signal_observer(int number, const siginfo_t *info);

/* For SIGSEGV, SIGABRT or SIGTERM. The job's action follows when the observer returns. */
void fg_hidden_handler_add(int number, fg_signal_observer *observer);
/* In a new child. Only the handler of SIGSEGV stays: a grandchild lacks the same pages. */
void fg_hidden_handlers_in_child(void);

bool fg_has_hidden_handler(int number);
/* sigaction, as the job should see it. */
int fg_visible_sigaction(int number, const struct sigaction *action, struct sigaction *old);
