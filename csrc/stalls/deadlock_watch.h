/* The watchdog's part in finding deadlocked children. */
#pragma once

/* Call at each tick, without the lock. */
void fg_deadlock_watch_tick(void);

/* For the pytest plugin: sends this signal to the main thread when a deadlock has been reported in
 * the run, so that a test which waits for that child can be stopped. 0 turns that off. */
void fg_deadlock_watch_set_signal(int number);
