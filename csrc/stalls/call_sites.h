/* The source lines that call collectives. Each is resolved on first use and then referred to by a
 * number, because its code may be gone by the time of a dump. */
#pragma once

#include "base/json.h"

/* The site of this thread's current call, or 0. Takes the lock only for a new site. */
int fg_call_site_now(uintptr_t caller);
/* Adds "where", "source" and "caller" to an open object. Hold the lock. */
void fg_call_site_write(int site, struct fg_text *json);
