#include "cures/child_variables.h"

#include <string.h>

#include "threads/inheritance.h"

/* Not setenv, which allocates. A variable that is not set needs no change. */
static void replace_variable(const char *assignment)
{
    const size_t length = strcspn(assignment, "=") + 1;
    for (char **entry = environ; entry && *entry; entry++) {
        if (strncmp(*entry, assignment, length) == 0)
            *entry = (char *)assignment;
    }
}

void fg_child_variables_apply(void)
{
    const struct fg_inheritance *child = fg_is_memory_trusted() ? fg_inheritance_own() : NULL;
    for (const struct fg_runtime *runtime = fg_runtimes; child && runtime->name; runtime++) {
        if (runtime->child_variable &&
            fg_inheritance_find_start(child, fg_wording + runtime->name) >= 0)
            replace_variable(fg_wording + runtime->child_variable);
    }
}
