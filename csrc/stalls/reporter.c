#include "stalls/reporter.h"

#include "output/console.h"

static struct fg_helper reporter;
static bool has_failed;

bool fg_reporter_is_available(void)
{
    return !has_failed && fg_helper_is_available();
}

void fg_reporter_start(const char *occasion)
{
    const bool is_running = reporter.keeper && reporter.owner == fg_pid();
    if (!is_running && fg_reporter_is_available() && fg_console_find() >= 0)
        has_failed = !fg_helper_start(&reporter, occasion, false);
}

enum fg_helper_state fg_reporter_poll(void)
{
    const enum fg_helper_state state = fg_helper_poll(&reporter);
    has_failed |= state == FG_HELPER_FAILED;
    return state;
}
