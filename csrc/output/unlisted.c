#include "output/unlisted.h"

#include <fcntl.h>

#include "base/process.h"
#include "output/live_directory.h"
#include "output/records.h"

#define MAX_LISTED 16

static pid_t exempt;

void fg_unlisted_exempt(void)
{
    exempt = fg_process.pid;
}

static uint64_t key_of(uint64_t place)
{
    struct stat program = {0};
    fg_stat("/proc/self/exe", &program);
    /* A test may assert on the forks of its children, whatever earlier tests did. */
    const char *test = place ? fg_getenv("PYTEST_CURRENT_TEST") : NULL;
    uint64_t key = fg_hash_number(fg_hash_string(FG_HASH_START, test ? test : ""), place);
    key = fg_hash_number(key, program.st_ino);
    return fg_hash_number(key, (uint64_t)fg_process.place.rank);
}

/* The processes of a host share this file. Each one that is listed appends its key. */
static int open_keys(void)
{
    char name[32];
    FG_FORMAT(name, "listed-%016lx", fg_hash_string(FG_HASH_START, fg_process.host));
    const char *path = fg_live_path(name);
    return path ? fg_open(path, O_RDWR | O_APPEND | O_CREAT | O_NOFOLLOW) : -1;
}

static size_t occurrences(int fd, uint64_t key)
{
    static uint64_t keys[512];
    size_t found = 0;
    ssize_t length;
    for (uint64_t at = 0;
         found < MAX_LISTED && (length = fg_read_at(fd, keys, sizeof keys, at)) > 0;
         at += sizeof keys) {
        for (size_t i = 0; i < (size_t)length / sizeof key; i++)
            found += keys[i] == key;
    }
    return found;
}

bool fg_unlisted_may_list(uint64_t place)
{
    const int fd = exempt == fg_process.pid ? -1 : open_keys();
    if (fd < 0)
        return true;
    const uint64_t key = key_of(place);
    const bool may_list = occurrences(fd, key) < MAX_LISTED; /* A race only lists one too many. */
    if (may_list)
        fg_write(fd, (const char *)&key, sizeof key);
    fg_close(fd);
    return may_list;
}

static int open_count_file(const char *path)
{
    const int flags = O_WRONLY | O_APPEND | O_NOFOLLOW;
    int fd = fg_open(path, flags);
    if (fd >= 0)
        return fd;
    fd = fg_open(path, flags | O_CREAT | O_EXCL);
    if (fd < 0) /* Another process may have just created it. */
        return fg_open(path, flags);
    struct fg_text *json = fg_record_begin("counter");
    fg_json_number(json, "format", FG_RECORD_FORMAT);
    fg_record_end(json);
    fg_write(fd, json->data, json->length);
    return fd;
}

bool fg_unlisted_add(int64_t forks)
{
    static char buffer[FG_RECORD_PATH_SIZE];
    struct fg_text path = FG_TEXT(buffer);
    if (!forks)
        return true;
    if (!fg_records_directory(&path))
        return false;
    fg_records_begin_host_name(&path);
    fg_text_add(&path, "unlisted.count");
    const int fd = open_count_file(buffer);
    if (fd < 0)
        return false;

    char digits[24];
    struct fg_text line = FG_TEXT(digits);
    fg_text_format(&line, "%ld\n", forks);
    const bool is_written = fg_write(fd, digits, line.length) == line.length;
    fg_close(fd);
    return is_written;
}
