#include "python_hooks.h"

#include "lock.h"
#include "paths.h"
#include "python.h"
#include "settings.h"

#define OLDEST_MINOR 8

static char source[2 * FG_PATH_SIZE + 256];

static int run_source(void *unused)
{
    (void)unused;
    fg_python.run_string(source, NULL);
    return 0;
}

/* The path goes as hex, which needs no quoting, and the inner exec keeps __main__ clean. */
static void compose_source(void)
{
    struct fg_text text = FG_TEXT(source);
    fg_text_add(&text, "exec('import os\\n__file__ = os.fsdecode(bytes.fromhex(\"");
    for (const char *byte = fg_package_directory(); *byte; byte++)
        fg_text_hex(&text, (unsigned char)*byte, 2);
    fg_text_add(
        &text,
        "\")) + \"_boot/start_hooks.py\"\\n"
        "try:\\n"
        " with open(__file__, \"rb\") as file: code = compile(file.read(), __file__, \"exec\")\\n"
        "except OSError: code = \"\"\\n"
        "exec(code)', {})");
}

void fg_python_hooks_request(void)
{
    if (!fg_settings.is_enabled || !fg_settings.is_preloaded || !fg_settings_need_python_hooks() ||
        fg_python.minor < OLDEST_MINOR || !fg_python.add_pending_call || !fg_python.run_string ||
        !fg_python.is_initialized())
        return;

    const struct fg_held held = fg_lock();
    const bool is_first = !source[0];
    if (is_first)
        compose_source();
    fg_unlock(held);
    if (is_first)
        fg_python.add_pending_call(run_source, NULL);
}
