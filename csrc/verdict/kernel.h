/* Whether the kernel copies pinned pages for the child of a fork. */
#pragma once

#include "base/system.h"

enum fg_answer {
    FG_NO,
    FG_YES,
    FG_CANNOT_TELL
};

struct fg_copy_on_fork {
    enum fg_answer copies;      /* every pinned page, huge ones too */
    bool copies_ordinary_pages; /* set only if it may not copy huge ones */
    bool is_reported;           /* over netlink; libraries trust it, even if it is wrong */
};

struct fg_copy_on_fork fg_kernel_copy_on_fork(void);

bool fg_kernel_is_at_least(int major, int minor);
