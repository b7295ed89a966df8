/* The one rule of --kill-on-stall. It reads no clock and no file. */
#pragma once

#include "stalls/control_files.h"

#define FG_LIMITS_FOR_WORK 10

/* The most that any thread or child of a rank has done within the last limit. */
enum fg_vote {
    FG_BLOCKED,
    FG_MAY_WORK,  /* It computed, was in a sleep that ends soon, or could not be seen or heard. */
    FG_MOVES_DATA /* or completed calls */
};

/* What a waiting rank has learnt of the others. Their votes arrive as changes of two stamps. */
struct fg_tally {
    int64_t stamps[2], changed_ms[2]; /* for FG_MAY_WORK and FG_MOVES_DATA */
    struct fg_answers {
        int count; /* Ranks 0 to count - 1 have answered. */
        uint32_t gpu_balance;
        int64_t most_gpu_calls;
        int64_t fewest_on_gpu; /* the calls of a rank that waits inside CUDA, plus one; or 0 */
    } answers;
};

/* Call for both votes at each tick. A vote stands for "lifetime_ms" after its stamp has changed. */
void fg_tally_add_stamp(struct fg_tally *tally, enum fg_vote vote, int64_t stamp, int64_t now_ms);
enum fg_vote fg_tally_of_stamps(const struct fg_tally *tally, int64_t now_ms, int64_t lifetime_ms);
void fg_tally_add_answer(struct fg_tally *tally, const struct fg_answer_to_stall *answer);
enum fg_vote fg_tally_of_answers(const struct fg_tally *tally, int world_size);

/* "waited_ms" is how long someone has waited for another rank, or for a deadlocked child. */
bool fg_may_kill(enum fg_vote strongest, int64_t waited_ms, int64_t limit_ms);
