/* Times this process's waits for other ranks. Only the watchdog calls these. */
#pragma once

#include "stalls/call_tracker.h"

struct fg_waiting {
    struct fg_step step;
    const struct fg_lane *lane; /* NULL for a wait in torch's native code */
    uint64_t mark;              /* tells this wait from the next; 0 when there is none */
    int64_t since_ms;
};

struct fg_standing {
    struct fg_waiting waiting;
    int64_t quiet_since_ms;  /* No call has been entered or left. */
    int64_t asleep_since_ms; /* The main thread has not run. */
};

void fg_standing_restart(int64_t now_ms);
/* Leaves this much time out of every wait. */
void fg_standing_postpone(int64_t ms);
/* Call at every tick. */
const struct fg_standing *fg_standing_update(int64_t now_ms);

enum fg_wait_outcome {
    FG_STILL_WAITING,
    FG_ARRIVED,
    FG_FAILED /* The call ended in an error, as when a peer dies. */
};
enum fg_wait_outcome fg_waiting_outcome(const struct fg_waiting *waiting);
