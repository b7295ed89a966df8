#include "cures/sigterm.h"

#include "verdict/fabric.h"

static struct sigaction displaced;

static bool is_fabrics(const struct sigaction *action)
{
    return fg_fabric_holds((uintptr_t)action->sa_handler);
}

void fg_sigterm_note_change(const struct sigaction *coming)
{
    struct sigaction present;
    if (is_fabrics(coming) && sigaction(SIGTERM, NULL, &present) == 0 && !is_fabrics(&present))
        displaced = present;
}

void fg_sigterm_take_back(void)
{
    struct sigaction present;
    if (sigaction(SIGTERM, NULL, &present) == 0 && is_fabrics(&present))
        sigaction(SIGTERM, &displaced, NULL);
}
