#include "verdict/allow.h"

#include "stacks/python/stack.h"

static FG_THREAD_LOCAL int blocks_on_thread;
static int blocks_in_process;

void fg_allow_change(int change)
{
    blocks_on_thread += change;
    __atomic_add_fetch(&blocks_in_process, change, __ATOMIC_RELAXED);
}

bool fg_allow_is_active(void)
{
    /* A native thread cannot enter allow() itself, so any Python thread's block covers it. */
    return blocks_on_thread > 0 || fg_getenv("FORKGUARD_ALLOWED_TEST") ||
           (__atomic_load_n(&blocks_in_process, __ATOMIC_RELAXED) > 0 && !fg_python_own_thread());
}

FG_RUN_BY_CHILD void fg_allow_reset_in_child(void)
{
    if (blocks_in_process != blocks_on_thread) /* An unconditional write would copy the page. */
        blocks_in_process = blocks_on_thread;
}
