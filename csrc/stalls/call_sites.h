/* The lines from which collectives are called. Each is looked up once and then known by a number,
 * since its code may be gone by the time that anybody asks. */
#pragma once

#include "base/json.h"

/* The site of this thread's current call, or 0. Takes the lock, for a new one only. */
int fg_call_site_now(uintptr_t caller);
/* Adds "where", "source" and "caller" to an open object. Hold the lock. */
void fg_call_site_write(int site, struct fg_text *json);
