#include "stalls/hints.h"

#include "base/settings.h"
#include "output/records.h"
#include "stalls/stall_message.h"

#define MAX_BUSY_HINTS 8

static struct hints {
    int64_t quiet_since_ms, asleep_since_ms; /* of the spells that were last looked at */
    int64_t next_ms, longest_ms;
    int busy_count;
    bool is_standing;
} hints;

void fg_hints_restart(void)
{
    hints = (struct hints){0};
}

bool fg_hint_is_due(const struct fg_standing *standing, int64_t now_ms)
{
    const int64_t limit = fg_settings.stall_after_ms;
    if (standing->quiet_since_ms != hints.quiet_since_ms) {
        hints.quiet_since_ms = standing->quiet_since_ms;
        hints.next_ms = standing->quiet_since_ms + limit;
    }
    const bool has_fallen_asleep = standing->asleep_since_ms != hints.asleep_since_ms &&
                                   now_ms - standing->asleep_since_ms >= limit;
    return limit && (now_ms >= hints.next_ms || has_fallen_asleep);
}

void fg_hint(struct fg_dump dump)
{
    const int64_t quiet_ms = dump.now_ms - dump.standing->quiet_since_ms;
    const bool is_busy = dump.activity > FG_IDLE;
    hints.next_ms = dump.now_ms + quiet_ms;
    if (dump.now_ms - dump.standing->asleep_since_ms >= fg_settings.stall_after_ms)
        hints.asleep_since_ms = dump.standing->asleep_since_ms;
    /* A job whose every step is long must not fill its log. A far longer step is still news. */
    if (is_busy && hints.busy_count++ >= MAX_BUSY_HINTS && quiet_ms < hints.longest_ms * 3 / 2)
        return;
    if (quiet_ms > hints.longest_ms)
        hints.longest_ms = quiet_ms;
    hints.is_standing = true;
    dump.is_overdue = is_busy && quiet_ms >= fg_activity_patience_ms(dump.activity);
    fg_dump_record(&dump);
    fg_stall_message_dump(&dump, NULL);
}

void fg_hint_withdraw(const struct fg_standing *standing)
{
    if (!hints.is_standing || standing->quiet_since_ms == hints.quiet_since_ms)
        return;
    hints.is_standing = false;
    struct fg_text *json = fg_watch_record_begin("resumed");
    fg_record_end(json);
    fg_stall_message_event("this rank has moved on", json);
}
