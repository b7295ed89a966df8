/* Writes JSON into a text. Pass a NULL key for an element of an array. */
#pragma once

#include "base/text.h"

void fg_json_open(struct fg_text *json, const char *key, char bracket);
void fg_json_close(struct fg_text *json, char bracket);
void fg_json_null(struct fg_text *json, const char *key);
void fg_json_bool(struct fg_text *json, const char *key, bool value);

/* A negative number is null. */
void fg_json_number(struct fg_text *json, const char *key, int64_t value);

/* A NULL or empty string is null. Bytes that are not UTF-8 become the lone surrogates that
 * Python's os.fsdecode gives them. */
void fg_json_string(struct fg_text *json, const char *key, const char *value);
