/* The Horovod adapter for --stall-after. It tracks hvd.shutdown, and intercepts Horovod's own stall
 * warning, the only sign of a stall inside a TensorFlow graph. See struct fg_adapter. */
#pragma once

#include "loader/objects.h"

void fg_horovod_consider(const struct fg_object *object, const struct fg_object *before_new);
/* Makes Horovod check for stalls often enough to warn within the limit. */
void fg_horovod_prepare(void);
