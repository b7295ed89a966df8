/* Hooks the C functions behind hvd.init(), in every guarded process. */
#pragma once

#include "loader/objects.h"

void fg_horovod_start_attach(const struct fg_object *object, const struct fg_object *before_new);
void fg_horovod_start_catch_up(void);
bool fg_horovod_is_running(void);
