/* The Horovod adapter for --stall-after. It tracks hvd.shutdown, and intercepts Horovod's own stall
 * warning, the only sign of a stall inside a TensorFlow graph. */
#include <stdlib.h>
#include <string.h>

#include "adapters/adapters.h"
#include "base/settings.h"
#include "loader/dynamic.h"
#include "output/enter.h"
#include "stalls/wait_timer.h"

#define PERIOD_VARIABLE "HOROVOD_STALL_CHECK_TIME_SECONDS"
#define DEFAULT_PERIOD_SECONDS 60
/* What "stream << text" calls in libstdc++. */
#define INSERT "_ZSt16__ostream_insertIcSt11char_traitsIcEERSt13basic_ostreamIT_T0_ES6_PKS3_l"

static struct fg_diversion shutdown_rows[2]; /* Horovod has one library for each framework. */
static void *(*real_insert)(void *stream, const char *text, long length);
static bool uses_tensorflow;

static bool is_in_horovod(uintptr_t address)
{
    struct fg_extent library;
    return fg_object_at(address, &library) &&
           fg_object_lookup(&library.object, "horovod_shutdown", false);
}

static int64_t period_ms(void)
{
    const char *value = fg_getenv(PERIOD_VARIABLE);
    const int64_t seconds = value ? fg_parse_number(value, NULL) : -1;
    return 1000 * (seconds < 0 || seconds > INT32_MAX ? DEFAULT_PERIOD_SECONDS : seconds);
}

static void store_warning(const char *text, size_t length)
{
    static const char heading[] = " ranks:\n", shutdown[] = "will shutdown";
    const char *list = memmem(text, length, heading, sizeof heading - 1);
    if (!list)
        return;
    list += sizeof heading - 1;
    FG_SCOPED const struct fg_held held = fg_enter();
    struct fg_library_warning *warning = &fg_library_warning;
    struct fg_text kept = FG_TEXT(warning->missing);
    /* Truncate each line, so that many ranks fit. */
    for (const char *line = list, *end; line < text + length; line = end + 1) {
        end = memchr(line, '\n', (size_t)(text + length - line)) ?: text + length;
        const size_t room = kept.length < 256 ? 120 : 8;
        fg_text_add_bytes(&kept, line, (size_t)(end - line) < room ? (size_t)(end - line) : room);
        fg_text_add(&kept, "\n");
    }
    warning->library = "Horovod";
    warning->last_ms = fg_uptime_ms();
    warning->first_ms = warning->first_ms ?: warning->last_ms;
    warning->period_ms = period_ms();
    warning->is_fatal |= memmem(text, length, shutdown, sizeof shutdown - 1) != NULL;
}

static void *wrap_insert(void *stream, const char *text, long length)
{
    static const char start[] = "One or more tensors were submitted";
    if (length > (long)sizeof start && memcmp(text, start, sizeof start - 1) == 0)
        store_warning(text, (size_t)length);
    return real_insert(stream, text, length);
}

static void shut_down(const struct fg_diversion *row, struct fg_caller caller)
{
    const struct fg_call call = {.name = "hvd.shutdown", .kind = FG_SHUTDOWN, .peer = -1};
    struct fg_call_slot *slot = fg_call_begin(call, caller);
    ((void (*)(void))row->real)();
    fg_call_end(slot, false);
}

static void shut_down_first(void)
{
    shut_down(&shutdown_rows[0], FG_CALLER);
}

static void shut_down_second(void)
{
    shut_down(&shutdown_rows[1], FG_CALLER);
}

static void attach(const struct fg_object *object, const struct fg_object *before_new)
{
    (void)before_new;
    shutdown_rows[0].name = shutdown_rows[1].name = "horovod_shutdown";
    shutdown_rows[0].wrapper = shut_down_first;
    shutdown_rows[1].wrapper = shut_down_second;

    /* Horovod's background thread calls MPI hundreds of times a second, even in a hung job. */
    fg_is_background_caller = is_in_horovod;
    uses_tensorflow |= fg_object_needs(object, "libtensorflow");
    const uintptr_t slot = fg_object_import_slot(object, INSERT);
    const uintptr_t bound = slot ? *(const uintptr_t *)slot : 0;
    if (!real_insert && bound)
        real_insert = (void *)(is_in_horovod(bound) ? fg_lookup(INSERT, true) : bound);
    if (real_insert && slot)
        fg_object_overwrite(object, slot, (uintptr_t)wrap_insert);
}

/* Makes Horovod warn within the limit. It takes up to four periods for a cached tensor. */
static void shorten_period(void)
{
    const int64_t seconds = fg_settings.stall_after_ms / 4000 ?: 1;
    if (!uses_tensorflow || seconds >= DEFAULT_PERIOD_SECONDS || fg_getenv(PERIOD_VARIABLE))
        return;
    char digits[8];
    FG_FORMAT(digits, "%ld", seconds);
    fg_library_warning.is_period_shortened = setenv(PERIOD_VARIABLE, digits, 0) == 0;
}

const struct fg_adapter fg_horovod_calls = {
    "horovod_shutdown",      FG_FOR_STALLS, shutdown_rows,
    FG_COUNT(shutdown_rows), attach,        .after_attach = shorten_period};
