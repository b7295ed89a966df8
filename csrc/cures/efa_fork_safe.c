#include "cures/precaution.h"

#include <stdlib.h>

#include "catalogue.h"
#include "hooks/lifecycle.h"
#include "output/message.h"
#include "output/records.h"
#include "verdict/devices.h"
#include "verdict/handlers.h"

/* Never RDMAV_FORK_SAFE: that one hides pages from children even where the kernel has no need. */
#define VARIABLE "FI_EFA_FORK_SAFE"

bool fg_precaution_is_due(void)
{
    /* Once it has started, the variable may be old libfabric's own and not the user's. */
    const bool would_clash = fg_huge_pages_are_demanded() && !fg_fabric_is_loaded(FG_LIBFABRIC);
    return !getenv(VARIABLE) && !would_clash && fg_host_has_rdma() &&
           !fg_kernel_copy_on_fork().is_reported;
}

void fg_precaution_note(void)
{
    struct fg_text *json = fg_record_begin("setting");
    fg_json_string(json, "name", VARIABLE);
    fg_json_string(json, "value", "1");
    fg_record_end(json);
    fg_records_append(json->data, json->length);
    fg_message_line(FG_PRECAUTION_NOTICE);
}

void fg_precaution_take(void)
{
    if (!fg_precaution_is_due() || setenv(VARIABLE, "1", 0) != 0)
        return;
    const struct fg_held held = fg_enter();
    fg_precaution_note();
    fg_unlock(held);
}
