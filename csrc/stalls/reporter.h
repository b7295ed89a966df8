/* The helper that prints one merged report of a stall. For the watchdog's thread; hold the lock. */
#pragma once

#include "output/helper.h"

/* Whether it can run, and has not failed. */
bool fg_reporter_is_available(void);
void fg_reporter_start(const char *occasion);
enum fg_helper_state fg_reporter_poll(void);
