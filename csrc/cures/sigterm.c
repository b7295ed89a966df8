#include "cures/sigterm.h"

#include "loader/hidden_handlers.h"
#include "verdict/fabric.h"

static struct sigaction replaced;

static bool is_fabric_handler(const struct sigaction *action)
{
    return fg_fabric_contains((uintptr_t)action->sa_handler);
}

void fg_sigterm_note_change(const struct sigaction *new_action)
{
    struct sigaction current;
    if (is_fabric_handler(new_action) && fg_visible_sigaction(SIGTERM, NULL, &current) == 0 &&
        !is_fabric_handler(&current))
        replaced = current;
}

void fg_sigterm_restore(void)
{
    struct sigaction current;
    if (fg_visible_sigaction(SIGTERM, NULL, &current) == 0 && is_fabric_handler(&current))
        fg_visible_sigaction(SIGTERM, &replaced, NULL);
}
