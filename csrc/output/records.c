#include "records.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "process.h"
#include "settings.h"

static struct {
    int64_t created;     /* part of the file's name; 0 until the file exists */
    int64_t loss_marked; /* likewise for the marker of a loss */
    unsigned number;
    bool has_header;
    bool ends_mid_line;
    int failure;
} file;

void fg_record_open(struct fg_text *json, const char *type)
{
    fg_json_open(json, NULL, '{');
    fg_json_string(json, "type", type);
    fg_json_number(json, "time_us", fg_now_microseconds());
}

struct fg_text *fg_record_begin(const char *type)
{
    static char line[96 * 1024];
    static struct fg_text json;
    json = FG_TEXT(line);
    fg_record_open(&json, type);
    return &json;
}

void fg_record_end(struct fg_text *json)
{
    fg_json_close(json, '}');
    fg_text_add(json, "\n");
}

static const char *file_path(int64_t created, const char *extension)
{
    static char path[FG_PATH_SIZE + 128];
    struct fg_text text = FG_TEXT(path);
    fg_text_add(&text, fg_settings.out);
    fg_text_add(&text, "/");
    for (const char *letter = fg_process.host; *letter; letter++)
        fg_text_add_bytes(&text, *letter > ',' && *letter <= 'z' && *letter != '/' ? letter : "_",
                          1);
    fg_text_add(&text, "-");
    fg_text_number(&text, fg_process.pid);
    fg_text_add(&text, "-");
    fg_text_number(&text, created);
    fg_text_add(&text, extension);
    return path;
}

static int open_named(int64_t created, int flags)
{
    return fg_open(file_path(created, ".jsonl"), O_WRONLY | O_APPEND | O_NOFOLLOW | flags);
}

/* `forkguard run` made it on its own host, and this one may not share that file system. */
static void make_directory(void)
{
    static char path[FG_PATH_SIZE];
    fg_copy(path, sizeof path, fg_settings.out);
    for (char *end = path + 1; *end; end++) {
        if (*end == '/') {
            *end = '\0';
            syscall(SYS_mkdirat, AT_FDCWD, path, 0700);
            *end = '/';
        }
    }
    syscall(SYS_mkdirat, AT_FDCWD, path, 0700);
}

/* Elsewhere than where the run began, a missing directory is not one that somebody deleted. */
static bool may_lack_directory(void)
{
    const char *origin = fg_getenv("FORKGUARD_ORIGIN");
    return origin && strcmp(origin, fg_process.host) != 0;
}

static int open_file(void)
{
    if (file.created) {
        const int fd = open_named(file.created, 0);
        if (fd >= 0 || errno != ENOENT)
            return fd;
        fg_records_restart(); /* Somebody deleted it. */
    }
    const int64_t now = fg_now_microseconds();
    int fd = open_named(now, O_CREAT | O_EXCL);
    if (fd < 0 && errno == ENOENT && may_lack_directory()) {
        make_directory();
        fd = open_named(now, O_CREAT | O_EXCL);
    }
    if (fd >= 0)
        file.created = now;
    return fd;
}

static bool write_line(int fd, const char *line, size_t length)
{
    if (file.ends_mid_line && fg_write(fd, "\n", 1) != 1)
        return false;
    errno = ENOSPC; /* What a short write means. */
    const size_t written = fg_write(fd, line, length);
    file.ends_mid_line = written > 0 && written < length;
    return written == length;
}

static bool write_header(int fd)
{
    static char line[32 * 1024];
    struct fg_text json = FG_TEXT(line);
    fg_record_open(&json, "process");
    fg_json_number(&json, "format", FG_RECORD_FORMAT);
    fg_process_write(&json);
    fg_rank_write_launchers(&json);
    fg_record_end(&json);
    return write_line(fd, json.data, json.length);
}

bool fg_records_append(const char *line, size_t length)
{
    if (!fg_settings.out[0])
        return false;
    const int fd = open_file();
    if (fd >= 0 && !file.has_header)
        file.has_header = write_header(fd);
    const bool is_written = fd >= 0 && file.has_header && (!length || write_line(fd, line, length));
    file.failure = is_written ? 0 : errno;
    if (fd >= 0)
        fg_close(fd);
    return is_written;
}

void fg_records_announce(void)
{
    fg_records_append("", 0);
}

void fg_records_mark_loss(bool is_lost)
{
    if (is_lost == (file.loss_marked != 0) || !fg_settings.out[0])
        return;
    /* An empty file made by mknod needs neither a descriptor nor a block. */
    if (is_lost) {
        file.loss_marked = file.created ? file.created : fg_now_microseconds();
        syscall(SYS_mknodat, AT_FDCWD, file_path(file.loss_marked, ".lost"), S_IFREG | 0600, 0);
    } else {
        syscall(SYS_unlinkat, AT_FDCWD, file_path(file.loss_marked, ".lost"), 0);
        file.loss_marked = 0;
    }
}

void fg_records_restart(void)
{
    file.loss_marked = 0;
    file.created = 0;
    file.has_header = file.ends_mid_line = false;
    file.number++;
}

unsigned fg_records_file_number(void)
{
    return file.number + 1; /* 0 is left for "never written". */
}

int fg_records_failure(void)
{
    return file.failure;
}
