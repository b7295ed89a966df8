#include "stacks/source_file.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/system.h"
#include "base/text.h"

#define MAX_PYTHON_SIZE (16 << 20)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct fg_source_file fg_source_file_read(const char *path, size_t max_size)
{
    /* A script may have come from a pipe or a device, where even opening it has side effects. */
    struct stat status;
    if (!fg_stat(path, &status) || !S_ISREG(status.st_mode))
        return (struct fg_source_file){0};
    const size_t size = ((size_t)status.st_size < max_size ? (size_t)status.st_size : max_size) + 1;
    const struct fg_source_file file = {fg_map(size), size};
    if (file.text && (fg_read_file(path, file.text, size) || status.st_size == 0))
        return file;
    fg_source_file_free(file);
    return (struct fg_source_file){0};
}

void fg_source_file_free(struct fg_source_file file)
{
    if (file.text)
        syscall(SYS_munmap, file.text, file.size);
}

struct fg_source_file fg_source_file_read_python(const char *path)
{
    const struct fg_source_file file = fg_source_file_read(path, MAX_PYTHON_SIZE);
    if (!file.text)
        return file;
    char *kept = file.text;
    const size_t skipped = fg_starts_with(kept, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
    for (const char *byte = file.text + skipped; *byte; byte++) {
        if (byte[0] != '\r' || byte[1] != '\n')
            *kept++ = *byte == '\r' ? '\n' : *byte == '\t' ? ' ' : *byte;
    }
    *kept = '\0';
    return file;
}

char *fg_source_find_line(char *text, int number)
{
    for (; text && number > 1 && (text = strchr(text, '\n')); number--)
        text++;
    return number == 1 ? text : NULL;
}
