#include "output/enter.h"

#include "base/process.h"
#include "output/records.h"
#include "output/sites.h"

struct fg_held fg_enter(void)
{
    const struct fg_held held = fg_lock();
    if (fg_process_refresh(held.pid)) {
        fg_records_restart();
        fg_sites_reset();
    }
    return held;
}
