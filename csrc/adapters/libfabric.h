/* Hooks fi_getinfo under --assume, for a job that starts libfabric without MPI. The libfabric on
 * this machine may be harmless where the cluster's is not. */
#pragma once

#include "loader/objects.h"

void fg_libfabric_attach(const struct fg_object *object, const struct fg_object *before_new);
