#include "stalls/control_files.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "base/settings.h"
#include "base/text.h"
#include "output/live_directory.h"
#include "output/trusted_paths.h"
#include "stalls/watchdog.h"

#define ANNOUNCEMENT_FILE "announcement"
#define FORMAT_LINE "format: 1\n"
/* A file is overwritten in one write and never truncated, so a reader never sees it empty. */
#define FILE_SIZE 128

static char directory[FG_PATH_SIZE + 128];
/* The job steps of a batch job share these files. A stall in one must not kill another. */
static int64_t launch;
static bool were_created;

static const char *path_of(const char *name, int64_t number)
{
    static char path[sizeof directory + 64];
    FG_FORMAT(path, number < 0 ? "%s%s" : "%s%s%ld", directory, name, number);
    return directory[0] ? path : "";
}

/* Each launch has its own stamps, but a request for stacks goes to all of them. */
static const char *stamp_path(const char *name)
{
    return path_of(name, strcmp(name, FG_REQUEST_FILE) == 0 ? -1 : launch);
}

/* "lines" may have one %ld, for the number. */
static bool store(const char *path, int flags, const char *lines, int64_t number)
{
    char content[FILE_SIZE + 1];
    struct fg_text text = FG_TEXT(content);
    fg_text_add(&text, FORMAT_LINE);
    fg_text_format(&text, lines, number);
    while (fg_text_room(&text))
        fg_text_add(&text, "\n");
    const int fd = fg_open(path, O_WRONLY | O_CREAT | O_NOFOLLOW | flags);
    if (fd < 0)
        return false;
    fg_write(fd, content, FILE_SIZE);
    fg_close(fd);
    return true;
}

static const char *load(const char *path)
{
    static char content[FILE_SIZE + 1];
    const int fd = fg_open(path, O_RDONLY | O_NOFOLLOW);
    if (fd < 0)
        return "";
    /* Without a sticky bit, anybody who can write to OUT can swap our directory for another. */
    struct stat status;
    const bool is_ours = fg_fstat(fd, &status) && !fg_is_foreign(status.st_uid, fg_settings.out);
    const ssize_t length = is_ours ? fg_read_at(fd, content, FILE_SIZE, 0) : 0;
    fg_close(fd);
    content[length > 0 ? length : 0] = '\0';
    return fg_starts_with(content, FORMAT_LINE) ? content : "";
}

void fg_control_files_create(void)
{
    const char *live = fg_live_path("");
    fg_copy(directory, sizeof directory, live ? live : "");
    launch = fg_rank_launch();
    static const char *const polled[] = {FG_REQUEST_FILE, FG_BUSY_FILE, FG_HEARTBEAT_FILE};
    for (size_t i = 0; i < FG_COUNT(polled); i++)
        store(stamp_path(polled[i]), O_EXCL, "", 0);
    store(path_of(ANNOUNCEMENT_FILE, -1), O_EXCL, "", 0);
    were_created |= fg_exists(path_of(ANNOUNCEMENT_FILE, -1));
}

bool fg_control_files_are_deleted(void)
{
    return were_created && !fg_exists(stamp_path(FG_BUSY_FILE));
}

void fg_announcement_read(struct fg_announcement *announcement)
{
    const char *content = load(path_of(ANNOUNCEMENT_FILE, -1));
    const int64_t stall = fg_labelled_number(content, "stall:");
    const int64_t phase = fg_labelled_number(content, "phase:");
    if (fg_labelled_number(content, "launch:") == launch && stall >= announcement->stall &&
        phase >= FG_NO_STALL && phase <= FG_KILLING)
        *announcement = (struct fg_announcement){
            stall, phase, (int)fg_labelled_number(content, "rank:"),
            fg_labelled_number(content, "waited:"), fg_labelled_number(content, "group:")};
}

void fg_announcement_write(const struct fg_announcement *announcement)
{
    char lines[FILE_SIZE];
    FG_FORMAT(lines, "stall: %ld\nphase: %d\nrank: %d\nwaited: %ld\nlaunch: %ld\ngroup: %ld",
              announcement->stall, announcement->phase, announcement->rank, announcement->waited_ms,
              launch, announcement->group);
    store(path_of(ANNOUNCEMENT_FILE, -1), 0, lines, 0);
}

bool fg_stall_number_claim(int64_t *stall)
{
    for (;; ++*stall) {
        const char *path = path_of("stall-", *stall);
        if (store(path, O_EXCL, "launch: %ld", launch) || errno != EEXIST)
            return true;
        const int64_t owner = fg_labelled_number(load(path), "launch:");
        if (owner == launch || owner < 0)
            return false;
    }
}

int64_t fg_stamp_read(const char *name)
{
    return fg_labelled_number(load(stamp_path(name)), "stamp:");
}

void fg_stamp_update(const char *name, bool is_dumping)
{
    const int64_t stamp = fg_now_microseconds() * 2 + is_dumping;
    store(stamp_path(name), 0, "stamp: %ld", stamp);
}

static const char *registry_path(int rank)
{
    return path_of(rank < 0 ? "lead" : "rank-", rank);
}

void fg_registry_add(int rank)
{
    store(registry_path(rank), 0, "pid: %ld", fg_pid());
}

pid_t fg_registry_pid(int rank)
{
    return (pid_t)fg_labelled_number(load(registry_path(rank)), "pid:");
}

bool fg_registry_is_complete(void)
{
    const int world_size = fg_watchdog_rank().world_size;
    static int registered;
    while (registered < world_size && fg_exists(registry_path(registered)))
        registered++;
    return registered >= world_size;
}

bool fg_has_supervisor(void)
{
    return fg_exists(path_of("supervisor", -1));
}
