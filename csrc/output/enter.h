/* The usual way to take the lock. */
#pragma once

#include "base/lock.h"

/* Takes the lock. In a new child, it also drops the record file and sites of the parent. */
struct fg_held fg_enter(void);
