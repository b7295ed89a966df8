#include "stalls/control_files.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "base/settings.h"
#include "base/text.h"
#include "output/live_directory.h"
#include "output/trusted_paths.h"
#include "stalls/host_cache.h"
#include "stalls/watchdog.h"

#define ANNOUNCEMENT_FILE "announcement"
#define FORMAT_LINE "format: 1\n"
/* A file is overwritten in one write and never truncated, so a reader never sees it empty. */
#define FILE_SIZE 128

static char directory[FG_PATH_SIZE + 128];
/* The job steps of a batch job share these files. A stall in one must not kill another. */
static int64_t launch;
static int64_t changes_seen;

static const char *path_of(const char *name, int64_t number)
{
    static char path[sizeof directory + 64];
    FG_FORMAT(path, number < 0 ? "%s%s" : "%s%s%ld", directory, name, number);
    return directory[0] ? path : "";
}

/* A name that ends in a dash gets the launch's number. The others are common to all launches. */
static const char *stamp_path(enum fg_stamp stamp)
{
    static const char names[][12] = {
        [FG_CHANGES_STAMP] = "changes",    [FG_REQUEST_STAMP] = "ask",
        [FG_IDLE_STAMP] = "idle",          [FG_DATA_STAMP] = "data-",
        [FG_WORK_STAMP] = "work-",         [FG_HEARTBEAT_STAMP] = "heartbeat-",
        [FG_EXPECTED_STAMP] = "expected-",
    };
    return path_of(names[stamp], fg_ends_with(names[stamp], "-") ? launch : -1);
}

static bool store_lines(const char *path, int flags, char content[FILE_SIZE + 1])
{
    const size_t length = strlen(content);
    memset(content + length, '\n', FILE_SIZE - length);
    const int fd = fg_open(path, O_WRONLY | O_CREAT | O_NOFOLLOW | flags);
    if (fd < 0)
        return false;
    fg_write(fd, content, FILE_SIZE);
    fg_close(fd);
    return true;
}

#define STORE(path, flags, ...)                                                                    \
    ({                                                                                             \
        char content[FILE_SIZE + 1];                                                               \
        FG_FORMAT(content, FORMAT_LINE __VA_ARGS__);                                               \
        store_lines(path, flags, content);                                                         \
    })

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
    /* A later MPI_Init without mpirun sets a launcher's variables, with a new id in each rank. */
    static pid_t launch_owner;
    if (launch_owner != fg_pid())
        launch = fg_rank_launch();
    launch_owner = fg_pid();
    /* The last one exists only if all do, so most processes make one request. */
    if (!fg_exists(stamp_path(FG_STAMP_COUNT - 1))) {
        STORE(path_of(ANNOUNCEMENT_FILE, -1), O_EXCL, "");
        for (enum fg_stamp stamp = 0; stamp < FG_STAMP_COUNT; stamp++)
            STORE(stamp_path(stamp), O_EXCL, "");
    }
    fg_host_cache_open(directory);
    changes_seen = -1;
}

int64_t fg_control_files_launch(void)
{
    return launch;
}

static int64_t read_changes(void)
{
    return fg_stamp_read(FG_CHANGES_STAMP);
}

bool fg_control_files_have_changed(void)
{
    const int64_t before = changes_seen;
    changes_seen = fg_host_cache_read(read_changes);
    return changes_seen != before;
}

void fg_announcement_read(struct fg_announcement *announcement)
{
    const char *content = load(path_of(ANNOUNCEMENT_FILE, -1));
    const int64_t stall = fg_labelled_number(content, "stall:");
    const int64_t phase = fg_labelled_number(content, "phase:");
    if (fg_labelled_number(content, "launch:") == launch && stall >= announcement->stall &&
        phase >= FG_NO_STALL && phase <= FG_RESTARTING)
        *announcement = (struct fg_announcement){stall,
                                                 phase,
                                                 (int)fg_labelled_number(content, "rank:"),
                                                 fg_labelled_number(content, "waited:"),
                                                 fg_labelled_number(content, "group:"),
                                                 fg_labelled_number(content, "merged:") == 1};
}

void fg_announcement_write(const struct fg_announcement *announcement)
{
    STORE(path_of(ANNOUNCEMENT_FILE, -1), 0,
          "stall: %ld\nphase: %d\nrank: %d\nwaited: %ld\nlaunch: %ld\ngroup: %ld\nmerged: %d",
          announcement->stall, announcement->phase, announcement->rank, announcement->waited_ms,
          launch, announcement->group, announcement->is_merged);
    fg_stamp_update(FG_CHANGES_STAMP);
}

bool fg_stall_number_claim(int64_t *stall)
{
    for (;; ++*stall) {
        const char *path = path_of("stall-", *stall);
        if (STORE(path, O_EXCL, "launch: %ld", launch) || errno != EEXIST)
            return true;
        const int64_t owner = fg_labelled_number(load(path), "launch:");
        if (owner == launch || owner < 0)
            return false;
    }
}

bool fg_stop_claim(void)
{
    return STORE(path_of("stop-", launch), O_EXCL, "");
}

int64_t fg_stamp_read(enum fg_stamp stamp)
{
    return fg_labelled_number(load(stamp_path(stamp)), "stamp:");
}

int64_t fg_stamp_update(enum fg_stamp stamp)
{
    const int64_t value = fg_now_microseconds();
    STORE(stamp_path(stamp), 0, "stamp: %ld", value);
    return value;
}

static const char *answer_path(int rank)
{
    char name[32];
    FG_FORMAT(name, "answer-%ld-", launch);
    return path_of(name, rank);
}

void fg_answer_write(int rank, const struct fg_answer_to_stall *answer)
{
    STORE(answer_path(rank), 0, "stall: %ld\ncalls: %ld\nbalance: %u\ngpu: %d", answer->stall,
          answer->gpu_calls, answer->gpu_balance, answer->is_on_gpu);
}

struct fg_answer_to_stall fg_answer_read(int rank)
{
    const char *content = load(answer_path(rank));
    return (struct fg_answer_to_stall){fg_labelled_number(content, "stall:"),
                                       fg_labelled_number(content, "calls:"),
                                       (uint32_t)fg_labelled_number(content, "balance:"),
                                       fg_labelled_number(content, "gpu:") == 1};
}

static const char *registry_path(int rank)
{
    return path_of(rank < 0 ? "lead" : "rank-", rank);
}

void fg_registry_add(int rank)
{
    STORE(registry_path(rank), 0, "pid: %d", fg_pid());
    if (rank >= 0) /* An earlier program of this rank may have said that it has exited. */
        syscall(SYS_unlinkat, AT_FDCWD, answer_path(rank), 0);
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
