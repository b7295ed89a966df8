#include "stalls/kill_rule.h"

#include <sys/param.h>

void fg_tally_add_stamp(struct fg_tally *tally, enum fg_vote vote, int64_t stamp, int64_t now_ms)
{
    const int index = vote - FG_MAY_WORK;
    if (stamp != tally->stamps[index] || !tally->changed_ms[index]) {
        tally->changed_ms[index] = now_ms;
        tally->answers = (struct fg_answers){0}; /* A rank that has worked may answer anew. */
    }
    tally->stamps[index] = stamp;
}

enum fg_vote fg_tally_of_stamps(const struct fg_tally *tally, int64_t now_ms, int64_t lifetime_ms)
{
    if (now_ms - tally->changed_ms[1] < lifetime_ms)
        return FG_MOVES_DATA;
    return now_ms - tally->changed_ms[0] < lifetime_ms ? FG_MAY_WORK : FG_BLOCKED;
}

void fg_tally_add_answer(struct fg_tally *tally, const struct fg_answer_to_stall *answer)
{
    struct fg_answers *answers = &tally->answers;
    answers->count++;
    answers->gpu_balance += answer->gpu_balance;
    answers->most_gpu_calls = MAX(answers->most_gpu_calls, answer->gpu_calls);
    if (answer->is_on_gpu)
        answers->fewest_on_gpu = MIN(answers->fewest_on_gpu ?: INT64_MAX, answer->gpu_calls + 1);
}

/* A rank inside CUDA is blocked only if it has enqueued a call that another lacks. If all calls
 * match, or if it is the one that is behind, its GPU may be working. */
enum fg_vote fg_tally_of_answers(const struct fg_tally *tally, int world_size)
{
    const struct fg_answers *answers = &tally->answers;
    const bool may_gpu_work =
        answers->fewest_on_gpu &&
        (!answers->gpu_balance || answers->fewest_on_gpu <= answers->most_gpu_calls);
    return answers->count < world_size || may_gpu_work ? FG_MAY_WORK : FG_BLOCKED;
}

bool fg_may_kill(enum fg_vote strongest, int64_t waited_ms, int64_t limit_ms)
{
    return strongest != FG_MOVES_DATA &&
           waited_ms >= (strongest == FG_MAY_WORK ? FG_LIMITS_FOR_WORK : 1) * limit_ms;
}
