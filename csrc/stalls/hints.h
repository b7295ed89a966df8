/* With no shared directory no bell can reach a rank. So one that has been quiet for the limit says
 * where it is unasked, in case another waits for it. Hold the lock. */
#pragma once

#include "stalls/dump.h"

void fg_hints_restart(void);
bool fg_hint_is_due(const struct fg_standing *standing, int64_t now_ms);
void fg_hint(struct fg_dump dump);
/* Says if the rank has moved on. Else a later stall would be blamed on the last hint's line. */
void fg_hint_withdraw(const struct fg_standing *standing);
