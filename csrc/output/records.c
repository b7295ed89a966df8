#include "output/records.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "base/batch_job.h"
#include "base/command_line.h"
#include "base/process.h"
#include "base/procfs.h"
#include "base/settings.h"
#include "output/trusted_paths.h"
#include "output/user_directory.h"
#include "stacks/python/interpreter.h"

#define MAX_ANCESTORS 8

static struct {
    int64_t created;     /* part of the file's name; 0 until the file exists */
    int64_t loss_marked; /* the same, for the .lost file */
    uid_t owner;
    unsigned number, appends;
    bool has_header;
    bool is_temporary; /* It has only its header, and is deleted when the process ends. */
    bool ends_mid_line;
    int failure;
} file;

static pid_t command; /* the first process of the run; its ancestors are not part of the job */
static pid_t rank;
static pid_t root; /* Its end is the end of the run, or of one batch job's part. */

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

bool fg_records_directory(struct fg_text *path)
{
    fg_user_directory_or_out(path);
    return path->length && !fg_is_untrusted(path->data);
}

void fg_records_add_run(struct fg_text *path)
{
    fg_text_add_run_id(path, fg_settings.run);
}

void fg_records_begin_name(struct fg_text *path)
{
    fg_text_add(path, "/");
    fg_records_add_run(path);
    fg_text_add(path, fg_settings.run[0] ? "+" : "");
}

void fg_records_begin_host_name(struct fg_text *path)
{
    fg_records_begin_name(path);
    for (const char *letter = fg_process.host; *letter; letter++)
        fg_text_add_bytes(path, *letter > ',' && *letter <= 'z' && *letter != '/' ? letter : "_",
                          1);
    fg_text_add(path, "-");
}

static char path_scratch[FG_RECORD_PATH_SIZE];

static const char *file_path(int64_t created, const char *extension)
{
    struct fg_text path = FG_TEXT(path_scratch);
    fg_user_directory_or_out(&path);
    fg_records_begin_host_name(&path);
    fg_text_format(&path, "%d-%ld%s", fg_process.pid, created, extension);
    return path_scratch;
}

static int open_named(int64_t created, int flags)
{
    return fg_open(file_path(created, ".jsonl"), O_WRONLY | O_APPEND | O_NOFOLLOW | flags);
}

/* `forkguard run` created the directory on its own host, whose file system we may not share. */
static void make_directory(void)
{
    char *path = path_scratch;
    fg_copy(path, sizeof path_scratch, fg_settings.out);
    for (char *end = path + 1; *end; end++) {
        if (*end == '/') {
            *end = '\0';
            syscall(SYS_mkdirat, AT_FDCWD, path, 0700);
            *end = '/';
        }
    }
    syscall(SYS_mkdirat, AT_FDCWD, path, 0700);
}

/* On the host where the run began, a missing directory was deleted, and we do not bring it back. */
static bool is_on_another_host(void)
{
    const char *origin = fg_getenv("FORKGUARD_ORIGIN");
    return origin && strcmp(origin, fg_process.host) != 0;
}

static uid_t owner_of(int fd)
{
    struct stat status;
    return fg_fstat(fd, &status) ? status.st_uid : file.owner;
}

static int create_named(int64_t created)
{
    struct fg_text directory = FG_TEXT(path_scratch);
    if (fg_records_directory(&directory))
        return open_named(created, O_CREAT | O_EXCL);
    errno = FG_UNTRUSTED;
    return -1;
}

/* `forkguard run srun` begins the run before the job has an id. See records/runs/layout.py. */
static void mark_batch_job(void)
{
    if (!*fg_batch_job() || !fg_settings.run[0] || fg_process.is_forked)
        return;
    struct fg_text path = FG_TEXT(path_scratch);
    fg_user_directory_or_out(&path);
    fg_text_format(&path, "/.job-%s+", fg_batch_job());
    fg_records_add_run(&path);
    if (!fg_exists(path_scratch))
        fg_create_empty_file(path_scratch);
}

static int open_file(void)
{
    if (file.created) {
        const int fd = open_named(file.created, 0);
        if (fd >= 0 ? owner_of(fd) == file.owner : errno != ENOENT)
            return fd;
        if (fd >= 0)
            fg_close(fd);
        fg_records_restart(); /* The file was deleted, or replaced by another user's. */
    }
    const int64_t now = fg_now_microseconds();
    int fd = create_named(now);
    if (fd < 0 && errno == ENOENT && is_on_another_host()) {
        make_directory();
        fd = create_named(now);
    }
    if (fd >= 0) {
        file.created = now;
        file.owner = owner_of(fd);
        mark_batch_job();
    }
    return fd;
}

static bool write_line(int fd, const char *line, size_t length)
{
    if (file.ends_mid_line && fg_write(fd, "\n", 1) != 1)
        return false;
    errno = ENOSPC; /* A short write sets no errno, and means that the disk is full. */
    const size_t written = fg_write(fd, line, length);
    file.ends_mid_line = written > 0 && written < length;
    return written == length;
}

static __attribute__((noinline)) void write_process(struct fg_text *json)
{
    static char program[FG_PATH_SIZE];
    fg_read_link("/proc/self/exe", program, sizeof program);

    fg_json_string(json, "run", fg_settings.run);
    fg_json_string(json, "job", fg_batch_job());
    fg_json_number(json, "uid", file.owner);
    fg_json_string(json, "host", fg_process.host);
    fg_json_number(json, "pid", fg_process.pid);
    fg_json_number(json, "parent_pid", syscall(SYS_getppid));
    struct fg_task task;
    fg_json_number(json, "start_ticks", fg_task_read(0, 0, &task) ? task.start_ticks : -1);
    fg_json_bool(json, "forked", fg_process.is_forked);
    fg_json_number(json, "rank", fg_process.place.rank);
    fg_json_number(json, "world_size", fg_process.place.world_size);
    fg_json_string(json, "program", program);
    fg_json_string(json, "script", fg_python.start ? fg_python_script() : NULL);
    fg_json_string(json, "python", fg_python.version);
    fg_json_string(json, "mode", fg_mode_name(fg_settings.mode));
    fg_json_string(json, "assume", fg_settings.profile_name);
    fg_json_string(json, "tag", fg_getenv("FORKGUARD_TAG"));
    fg_json_bool(json, "is_rank", fg_records_are_of_rank());
    const bool is_root = root == fg_process.pid;
    fg_json_string(json, "role", !is_root ? NULL : fg_is_slurm_task() ? "task" : "command");
    if (fg_records_are_of_rank() || is_root)
        fg_json_number(json, "pid_namespace", fg_pid_namespace());
    fg_json_bool(json, "preloaded", fg_settings.is_preloaded);
}

/* Most short processes have no file, so a reader needs these names to build the process tree. */
static __attribute__((noinline)) void write_ancestors(struct fg_text *json)
{
    fg_json_open(json, "ancestors", '[');
    struct fg_task task = {.parent = (pid_t)syscall(SYS_getppid)};
    for (int level = 0; level < MAX_ANCESTORS && task.parent > 0; level++) {
        const pid_t pid = task.parent;
        if (!fg_task_read(pid, 0, &task) || strcmp(task.name, "forkguard") == 0)
            break;
        fg_json_open(json, NULL, '{');
        fg_json_number(json, "pid", pid);
        fg_json_string(json, "name", task.name);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
}

static bool write_header(int fd)
{
    static char line[32 * 1024];
    struct fg_text json = FG_TEXT(line);
    fg_record_open(&json, "process");
    fg_json_number(&json, "format", FG_RECORD_FORMAT);
    write_process(&json);
    fg_rank_write_launchers(&json);
    if (command != fg_process.pid && !file.is_temporary)
        write_ancestors(&json);
    fg_record_end(&json);
    return write_line(fd, json.data, json.length);
}

static bool append(const char *line, size_t length)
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

bool fg_records_append(const char *line, size_t length)
{
    file.is_temporary = false;
    const bool is_written = append(line, length);
    file.appends++; /* Afterwards, since a reader may be on another thread. */
    return is_written;
}

bool fg_record_commit(struct fg_text *json)
{
    fg_record_end(json);
    return fg_records_append(json->data, json->length);
}

void fg_records_mark_command(void)
{
    command = fg_process.pid;
}

void fg_records_mark_root(void)
{
    root = fg_process.pid;
}

void fg_records_mark_rank(void)
{
    rank = fg_process.pid;
}

bool fg_records_are_of_rank(void)
{
    return rank == fg_process.pid;
}

void fg_records_create_file(bool is_temporary)
{
    file.is_temporary = is_temporary && !file.created;
    file.is_temporary &= append("", 0);
}

bool fg_records_are_kept(void)
{
    return file.created && !file.is_temporary;
}

FG_RUN_BY_CHILD bool fg_records_are_temporary(void)
{
    return file.is_temporary;
}

void fg_records_remove_temporary(void)
{
    if (!file.is_temporary)
        return;
    syscall(SYS_unlinkat, AT_FDCWD, file_path(file.created, ".jsonl"), 0);
    fg_records_restart();
}

void fg_records_mark_loss(bool is_lost)
{
    if (is_lost == (file.loss_marked != 0) || !fg_settings.out[0] || file.failure == FG_UNTRUSTED)
        return;
    /* An empty file can be created with no free descriptor and on a full disk. */
    if (is_lost) {
        file.loss_marked = file.created ? file.created : fg_now_microseconds();
        fg_create_empty_file(file_path(file.loss_marked, ".lost"));
    } else {
        syscall(SYS_unlinkat, AT_FDCWD, file_path(file.loss_marked, ".lost"), 0);
        file.loss_marked = 0;
    }
}

void fg_records_restart(void)
{
    file.loss_marked = 0;
    file.created = 0;
    file.has_header = file.ends_mid_line = file.is_temporary = false;
    file.number++;
}

unsigned fg_records_file_number(void)
{
    return file.number + 1; /* 0 means "never written". */
}

unsigned fg_records_count(void)
{
    return file.appends;
}

int fg_records_failure(void)
{
    return file.failure;
}
