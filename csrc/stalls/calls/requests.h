/* Maps a library's handle of an unfinished call, such as an MPI request, to that call. An entry may
 * be displaced by a later one. Needs no lock. */
#pragma once

#include "stalls/calls/log.h"

void fg_request_keep(uint64_t handle, const struct fg_call *call);
/* Also finds one that has finished, since a persistent request can be started again. */
const struct fg_call *fg_request_find(uint64_t handle);
/* False if it is unknown, or had finished already. */
bool fg_request_finish(uint64_t handle, bool has_failed);
