#include "cures/efa_fork_safe.h"

#include <stdlib.h>

#include "catalogue.h"
#include "output/enter.h"
#include "output/message.h"
#include "output/records.h"
#include "verdict/fabric.h"
#include "verdict/fork_support.h"

/* Never RDMAV_FORK_SAFE: that one keeps pages from children even on kernels that do not need it. */
#define VARIABLE "FI_EFA_FORK_SAFE"

bool fg_efa_fork_safe_is_needed(void)
{
    /* Once an old libfabric has started, it may have set the huge-page variable itself. */
    const bool would_clash = fg_huge_pages_are_requested() && !fg_fabric_is_loaded(FG_LIBFABRIC);
    return !getenv(VARIABLE) && !would_clash && fg_host_has_rdma() &&
           !fg_kernel_copy_on_fork().is_reported;
}

void fg_efa_fork_safe_report(void)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    struct fg_text *json = fg_record_begin("setting");
    fg_json_string(json, "name", VARIABLE);
    fg_json_string(json, "value", "1");
    fg_record_commit(json);
    fg_message_line(FG_EFA_FORK_SAFE_NOTICE);
}

void fg_efa_fork_safe_apply(void)
{
    if (fg_efa_fork_safe_is_needed() && setenv(VARIABLE, "1", 0) == 0)
        fg_efa_fork_safe_report();
}
