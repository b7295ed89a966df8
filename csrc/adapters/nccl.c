/* The NCCL adapter for --stall-after. A call only enqueues work on the GPU, so the rank waits
 * later, inside CUDA: see stalls/native_waits.c. */
#include "adapters/adapters.h"
#include "loader/dynamic.h"
#include "output/enter.h"
#include "stalls/calls/channels.h"
#include "stalls/calls/gpu.h"
#include "stalls/calls/sites.h"
#include "stalls/library_threads.h"
#include "stalls/watchdog.h"

#define IN_PROGRESS 7 /* of a nonblocking communicator; it is no failure */

/* Columns: the function, its kind, and the positions (from 1) of the count, the peer or root, and
 * the communicator. The type follows the count. */
#define EACH_LAUNCH(X)                                                                             \
    X(AllGather, FG_COLLECTIVE, 3, 0, 5)                                                           \
    X(AllReduce, FG_COLLECTIVE, 3, 0, 6)                                                           \
    X(AlltoAll, FG_COLLECTIVE, 3, 0, 5)                                                            \
    X(Bcast, FG_COLLECTIVE, 2, 4, 5)                                                               \
    X(Broadcast, FG_COLLECTIVE, 3, 5, 6)                                                           \
    X(Gather, FG_COLLECTIVE, 3, 5, 6)                                                              \
    X(Recv, FG_RECEIVE, 2, 4, 5)                                                                   \
    X(Reduce, FG_COLLECTIVE, 3, 6, 7)                                                              \
    X(ReduceScatter, FG_COLLECTIVE, 3, 0, 6)                                                       \
    X(Scatter, FG_COLLECTIVE, 3, 5, 6)                                                             \
    X(Send, FG_SEND, 2, 4, 5)
#define EACH_OTHER(X)                                                                              \
    X(CommInitRank)                                                                                \
    X(CommInitRankConfig)                                                                          \
    X(CommInitRankScalable)                                                                        \
    X(CommSplit)                                                                                   \
    X(CommShrink)                                                                                  \
    X(CommDestroy)                                                                                 \
    X(CommAbort)                                                                                   \
    X(GroupEnd)

#define AS_INDEX(name, ...) name,
enum {
    EACH_LAUNCH(AS_INDEX) EACH_OTHER(AS_INDEX) ROW_COUNT
};
static struct fg_diversion rows[ROW_COUNT];
#define REAL(name) ((typeof(&wrap_##name))rows[name].real)

struct unique_id {
    uint64_t words[16];
};

static int (*query_size)(uintptr_t communicator, int *size);
static int (*query_rank)(uintptr_t communicator, int *rank);
static FG_THREAD_LOCAL bool is_inside; /* NCCL calls its own functions too. */

static bool has_failed(int result)
{
    return result != 0 && result != IN_PROGRESS;
}

static const char *type_name(fg_word type)
{
    static const char names[][12] = {"int8",   "uint8",   "int32",   "uint32",  "int64",
                                     "uint64", "float16", "float32", "float64", "bfloat16"};
    return (unsigned)type < FG_COUNT(names) ? names[(unsigned)type] : NULL;
}

/* A communicator from a split can be asked for its size only once it is in use. */
static struct fg_group *group_of(uintptr_t communicator)
{
    struct fg_group *group = fg_group_of(communicator);
    if (group && !group->size && query_size && query_rank) {
        query_rank(communicator, &group->rank);
        query_size(communicator, &group->size);
    }
    return group;
}

#define PARAMETERS                                                                                 \
    fg_word a, fg_word b, fg_word c, fg_word d, fg_word e, fg_word f, fg_word g, fg_word h

struct launch {
    int row, kind, count, peer, communicator;
};

static void log_launch(struct launch launch, const fg_word *arguments, struct fg_call_slot *slot,
                       struct fg_caller caller)
{
    struct fg_group *group = group_of(arguments[launch.communicator]);
    if (!group)
        return;
    struct fg_call call = {.name = rows[launch.row == Bcast ? Broadcast : launch.row].name,
                           .type = type_name(arguments[launch.count + 1]),
                           .group = group->id,
                           .count = (int64_t)arguments[launch.count],
                           .peer = launch.peer ? (int)arguments[launch.peer] : -1,
                           .tag = -1,
                           .kind = launch.kind,
                           .state = FG_END_UNSEEN};
    if (call.kind == FG_COLLECTIVE)
        call.number = ++group->calls;
    else
        fg_channel_number(&call, true);
    fg_gpu_calls_add(&call, group);
    fg_call_post(slot, &call, caller);
}

/* A launch blocks while the GPU's queue is full, or while NCCL connects to a new peer. */
static int wait_in(int row, struct fg_call_slot *slot, struct fg_caller caller, PARAMETERS)
{
    fg_call_enter(slot, &(struct fg_call){rows[row].name, .kind = FG_GPU, .peer = -1}, caller);
    const bool was_inside = is_inside;
    is_inside = true;
    const int result = ((int (*)(PARAMETERS))rows[row].real)(a, b, c, d, e, f, g, h);
    is_inside = was_inside;
    fg_call_leave(slot, has_failed(result));
    return result;
}

#define AS_LAUNCH(name, ...)                                                                       \
    static int wrap_##name(PARAMETERS)                                                             \
    {                                                                                              \
        struct fg_call_slot *slot = fg_call_slot_for(FG_CALLER);                                   \
        if (!is_inside)                                                                            \
            log_launch((struct launch){name, __VA_ARGS__},                                         \
                       (const fg_word[]){0, a, b, c, d, e, f, g, h}, slot, FG_CALLER);             \
        return wait_in(name, slot, FG_CALLER, a, b, c, d, e, f, g, h);                             \
    }
EACH_LAUNCH(AS_LAUNCH)

static int wrap_GroupEnd(void)
{
    return wait_in(GroupEnd, fg_call_slot_for(FG_CALLER), FG_CALLER, 0, 0, 0, 0, 0, 0, 0, 0);
}

/* The making of a communicator. */
struct start {
    struct fg_group group;
    struct fg_call_slot *slot;
    bool was_inside;
};

static bool is_called_by_torch(uintptr_t address)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    struct fg_extent caller;
    return fg_object_at(address, &caller) &&
           fg_starts_with(fg_object_name(&caller.object), "libtorch");
}

/* The ranks wait in "meeting": in its next collective. */
static struct start begin_start(int row, struct fg_group made, struct fg_group *meeting,
                                struct fg_caller caller)
{
    struct start start = {made, .was_inside = is_inside};
    if (is_inside)
        return start;
    is_inside = true;
    start.group.is_on_gpu = true;
    start.group.is_inner = is_called_by_torch(caller.address);
    const struct fg_call call = {rows[row].name, .kind = FG_START, .peer = -1,
                                 .group = meeting ? meeting->id : FG_UNKNOWN_GROUP,
                                 .number = meeting ? ++meeting->calls : 0};
    start.group.id = made.id ?: fg_hash_number(fg_hash_number(call.group, call.number), made.rank);
    __atomic_add_fetch(&fg_gpu_calls.starting_groups, 1, __ATOMIC_RELAXED);
    start.slot = fg_call_begin(call, caller);
    start.group.site = start.slot ? start.slot->call.site : 0;
    if (!start.slot) /* NCCL's threads poll, whoever has started them. */
        fg_library_threads_before_start();
    return start;
}

static int end_start(struct start *start, const uintptr_t *made, int result)
{
    if (start->was_inside)
        return result;
    is_inside = false;
    if (!start->slot)
        fg_library_threads_after_start();
    fg_call_end(start->slot, has_failed(result));
    __atomic_sub_fetch(&fg_gpu_calls.starting_groups, 1, __ATOMIC_RELAXED);
    fg_group_remove(start->group.id, start->group.id);
    start->group.handle = !has_failed(result) && made ? *made : 0;
    if (start->group.handle && fg_group_add(start->group))
        fg_gpu_calls.has_groups = true;
    return result;
}

/* Until the communicator exists, its id is its handle too. */
static struct start begin_init(int row, const struct unique_id *unique, int size, int rank,
                               struct fg_caller caller)
{
    uint64_t id = FG_HASH_START;
    for (size_t i = 0; unique && i < FG_COUNT(unique->words); i++)
        id = fg_hash_number(id, unique->words[i]);
    const struct fg_group made = {.handle = id, .id = id, .size = size, .rank = rank, .calls = 1};
    struct fg_group *meeting = is_inside ? NULL : fg_group_add(made);
    if (meeting)
        meeting->calls = 0;
    if (!fg_calls_have_started() && size > 1)
        fg_watchdog_set_rank_if_unknown(rank, size);
    return begin_start(row, made, meeting, caller);
}

static int wrap_CommInitRank(uintptr_t *made, int size, struct unique_id id, int rank)
{
    struct start start = begin_init(CommInitRank, &id, size, rank, FG_CALLER);
    return end_start(&start, made, REAL(CommInitRank)(made, size, id, rank));
}

static int wrap_CommInitRankConfig(uintptr_t *made, int size, struct unique_id id, int rank,
                                   void *config)
{
    struct start start = begin_init(CommInitRankConfig, &id, size, rank, FG_CALLER);
    return end_start(&start, made, REAL(CommInitRankConfig)(made, size, id, rank, config));
}

static int wrap_CommInitRankScalable(uintptr_t *made, int size, int rank, int count,
                                     struct unique_id *ids, void *config)
{
    struct start start = begin_init(CommInitRankScalable, ids, size, rank, FG_CALLER);
    return end_start(&start, made,
                     REAL(CommInitRankScalable)(made, size, rank, count, ids, config));
}

/* Its id comes from the parent's, the number of this call, and the colour. */
static int wrap_CommSplit(uintptr_t parent, int colour, int key, uintptr_t *made, void *config)
{
    struct start start =
        begin_start(CommSplit, (struct fg_group){.rank = colour}, group_of(parent), FG_CALLER);
    return end_start(&start, made, REAL(CommSplit)(parent, colour, key, made, config));
}

/* The ranks that it excludes do not call it, so it is no collective of the parent's. */
static int wrap_CommShrink(uintptr_t parent, int *excluded, int count, uintptr_t *made,
                           void *config, int flags)
{
    const struct fg_group *old = fg_group_of(parent);
    uint64_t id = fg_hash_number(FG_HASH_START, old ? old->id : 0);
    for (int i = 0; excluded && i < count; i++)
        id += fg_hash_number(FG_HASH_START, (uint64_t)excluded[i]);
    struct start start = begin_start(CommShrink, (struct fg_group){.id = id}, NULL, FG_CALLER);
    return end_start(&start, made, REAL(CommShrink)(parent, excluded, count, made, config, flags));
}

static int destroy(int row, uintptr_t communicator, struct fg_caller caller)
{
    const struct fg_group *group = fg_group_of(communicator);
    const uint64_t id = group ? group->id : 0;
    const int result =
        wait_in(row, fg_call_slot_for(caller), caller, communicator, 0, 0, 0, 0, 0, 0, 0);
    fg_group_remove(communicator, id);
    return result;
}

static int wrap_CommDestroy(uintptr_t communicator)
{
    return destroy(CommDestroy, communicator, FG_CALLER);
}

static int wrap_CommAbort(uintptr_t communicator)
{
    return destroy(CommAbort, communicator, FG_CALLER);
}

static void attach(const struct fg_object *object, const struct fg_object *before_new)
{
    (void)before_new;
#define FILL(function, ...)                                                                        \
    rows[function].name = "nccl" #function;                                                        \
    rows[function].wrapper = wrap_##function;
    EACH_LAUNCH(FILL)
    EACH_OTHER(FILL)
    if (!fg_diversion_is_in_use(&rows[AllReduce])) { /* A second copy of NCCL stays unhooked. */
        query_size = (void *)fg_object_lookup(object, "ncclCommCount", true);
        query_rank = (void *)fg_object_lookup(object, "ncclCommUserRank", true);
    }
}

const struct fg_adapter fg_nccl = {"ncclAllReduce", FG_FOR_STALLS, rows, ROW_COUNT,
                                   .attach = attach};
