#include "base/json.h"

#include <string.h>

/* A long string is truncated to leave this much room, so that the record can still be closed. */
#define CLOSING_ROOM(json) ((json)->size / 16)

static void begin_value(struct fg_text *json, const char *key)
{
    if (json->length && !strchr("{[\n", json->data[json->length - 1]))
        fg_text_add(json, ",");
    if (key)
        fg_text_format(json, "\"%s\":", key);
}

void fg_json_open(struct fg_text *json, const char *key, char bracket)
{
    begin_value(json, key);
    fg_text_add_bytes(json, &bracket, 1);
}

void fg_json_close(struct fg_text *json, char bracket)
{
    fg_text_add_bytes(json, &bracket, 1);
}

void fg_json_null(struct fg_text *json, const char *key)
{
    begin_value(json, key);
    fg_text_add(json, "null");
}

void fg_json_bool(struct fg_text *json, const char *key, bool value)
{
    begin_value(json, key);
    fg_text_add(json, value ? "true" : "false");
}

void fg_json_number(struct fg_text *json, const char *key, int64_t value)
{
    if (value < 0) {
        fg_json_null(json, key);
        return;
    }
    begin_value(json, key);
    fg_text_number(json, value);
}

void fg_json_string(struct fg_text *json, const char *key, const char *value)
{
    if (!value || !*value) {
        fg_json_null(json, key);
        return;
    }
    begin_value(json, key);
    fg_text_add(json, "\"");
    const size_t start = json->length;
    while (*value && (json->length - start < 32 || fg_text_room(json) > CLOSING_ROOM(json))) {
        const unsigned char byte = (unsigned char)*value;
        const size_t length = fg_utf8_length(value);
        if (length == 0 || byte < 0x20) {
            fg_text_format(json, "\\u%04x", length ? byte : 0xdc00 + byte);
            value++;
            continue;
        }
        if (byte == '"' || byte == '\\')
            fg_text_add(json, "\\");
        fg_text_add_bytes(json, value, length);
        value += length;
    }
    fg_text_add(json, "\"");
}
