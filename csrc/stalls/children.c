#include "stalls/children.h"

#include <sys/param.h>

#include "base/procfs.h"
#include "stalls/own_thread.h"

struct search {
    pid_t process;
    bool is_found;
};

static bool stop_at_own_thread(int thread, void *context)
{
    struct search *search = context;
    struct fg_task task;
    search->is_found = fg_task_read(search->process, thread, &task) && fg_is_own_thread(&task);
    return !search->is_found;
}

size_t fg_children_list_unwatched(pid_t *descendants, size_t room, bool *has_watched)
{
    static pid_t left_out[1024];
    const size_t count = fg_descendants_list(0, descendants, MIN(room, FG_COUNT(left_out)));
    size_t kept = 0, left_out_count = 0;
    for (size_t i = 0; i < count; i++) {
        struct fg_task task = {0};
        struct search search = {descendants[i], false};
        fg_task_read(search.process, 0, &task);
        for (size_t k = 0; k < left_out_count; k++)
            search.is_found |= left_out[k] == task.parent;
        if (!search.is_found)
            fg_each_numbered_entry(fg_proc_path(search.process, 0, "task").text, stop_at_own_thread,
                                   &search);
        if (search.is_found)
            left_out[left_out_count++] = search.process;
        else
            descendants[kept++] = search.process;
    }
    *has_watched = left_out_count;
    return kept;
}
