/* The source lines that call collectives. Each is resolved on first use and then referred to by a
 * number, because its code may be gone by the time of a dump. */
#pragma once

#include "stalls/calls/tracker.h"

/* The site of this thread's current call, or 0. Takes the lock only for a new site. */
uint16_t fg_call_site_now(struct fg_caller caller);

/* Hold the lock for these three. */

/* Adds "where", "source" and "caller" to an open object. */
void fg_call_site_write(int site, struct fg_text *json);
/* The number by which the current record refers to the site, or -1. */
int fg_call_site_refer(int site);
/* Adds "sites": those that the record refers to, in that order. */
void fg_call_sites_write(struct fg_text *json);
