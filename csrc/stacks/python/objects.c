#include "stacks/python/objects.h"

#include <string.h>

#define FIRST_MINOR_WITH_NEW_KEYS 11
#define MAX_SEARCHED_GLOBALS 32

bool fg_python_has_type(uintptr_t object, uintptr_t type, bool stable)
{
    return object &&
           fg_word_at(object + fg_target_python()->layout->object_size - 8, stable) == type;
}

/* U+DC80 to U+DCFF are surrogate escapes for a file name's undecodable bytes: restore those. */
static void add_character(struct fg_text *text, uint32_t character)
{
    char bytes[4];
    size_t count = 1;
    if (character < 0x80 || (character >= 0xdc80 && character <= 0xdcff)) {
        bytes[0] = (char)character;
    } else {
        count = character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
        for (size_t i = count - 1; i > 0; i--, character >>= 6)
            bytes[i] = (char)(0x80 | (character & 0x3f));
        bytes[0] = (char)((0xff00 >> count) | character);
    }
    fg_text_add_bytes(text, bytes, count);
}

bool fg_python_add_string(struct fg_text *text, uintptr_t string, bool stable)
{
    const struct fg_python_layout *layout = fg_target_python()->layout;
    if (!fg_python_has_type(string, fg_target_python()->string_type, stable))
        return false;
    const uint32_t state = (uint32_t)fg_int_at(string + layout->object_size + 16, stable) >>
                           layout->unicode_kind_shift;
    const size_t width = state & 7;
    const bool is_compact = state & 8, is_ascii = state & 16;
    if (!is_compact || (width != 1 && width != 2 && width != 4))
        return false;

    size_t left = fg_word_at(string + layout->object_size, stable);
    uintptr_t at = string + (is_ascii ? layout->ascii_size : layout->unicode_size);
    char part[256];
    while (left && fg_text_room(text)) {
        const size_t count = left < sizeof part / width ? left : sizeof part / width;
        if (!fg_load(part, at, count * width, stable))
            return false;
        if (is_ascii)
            fg_text_add_bytes(text, part, count);
        for (size_t i = 0; !is_ascii && i < count; i++) {
            uint32_t character = 0;
            memcpy(&character, part + i * width, width);
            add_character(text, character);
        }
        at += count * width;
        left -= count;
    }
    return true;
}

/* An entry ends with its key and its value, and may start with the key's hash. */
struct entries {
    uintptr_t first;
    int64_t count;
    size_t words;
};

static struct entries entries_of(uintptr_t keys)
{
    const struct fg_python *python = fg_target_python();
    struct fg_python_old_keys old;
    struct fg_python_keys new;
    if (python->minor < FIRST_MINOR_WITH_NEW_KEYS && fg_peek(&old, keys, sizeof old)) {
        const size_t index_size = old.index_count <= 0xff ? 1 : old.index_count <= 0xffff ? 2 : 4;
        return (struct entries){keys + sizeof old + (size_t)old.index_count * index_size, old.count,
                                3};
    }
    if (python->minor >= FIRST_MINOR_WITH_NEW_KEYS && fg_peek(&new, keys, sizeof new) &&
        new.log2_index_bytes < 64)
        return (struct entries){keys + sizeof new + (UINT64_C(1) << new.log2_index_bytes),
                                new.count, new.kind == FG_PY_KEYS_WITH_HASHES ? 3 : 2};
    return (struct entries){0};
}

/* Another thread may resize the dict meanwhile, so no read here is stable. */
uintptr_t fg_python_global(uintptr_t globals, const char *name)
{
    const uintptr_t fields = globals + fg_target_python()->layout->object_size;
    if (fg_word_at(fields + FG_PY_DICT_VALUES, false)) /* A split table: not a module's dict. */
        return 0;
    const struct entries entries = entries_of(fg_word_at(fields + FG_PY_DICT_KEYS, false));
    for (int64_t i = 0; i < entries.count && i < MAX_SEARCHED_GLOBALS; i++) {
        const uintptr_t end = entries.first + (size_t)(i + 1) * entries.words * 8;
        char key[32];
        struct fg_text text = FG_TEXT(key);
        if (fg_python_add_string(&text, fg_word_at(end - 16, false), false) &&
            strcmp(key, name) == 0)
            return fg_word_at(end - 8, false);
    }
    return 0;
}
