#include "hooks/unguarded_exec.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>

#include "adapters/job_library.h"
#include "base/process.h"
#include "base/settings.h"
#include "hooks/command_kind.h"
#include "hooks/lifecycle.h"
#include "output/records.h"
#include "stacks/blame.h"
#include "stacks/python/interpreter.h"
#include "verdict/exec_target.h"

#define SHIM_NAME "libforkguard.so"
#define RECORD_SIZE 1536
#define MAX_SEGMENTS 8 /* Enough to find PT_INTERP, which precedes every PT_LOAD. */

/* Functions with a buffer are not inlined: a crash handler calls exec on a small stack. */

static const char kind_names[][12] = {
    [FG_COMMAND_TOOL] = "tool", [FG_COMMAND_PYTHON] = "python", [FG_COMMAND_LAUNCHER] = "launcher"};

/* If a name occurs twice, the loader uses the last one. */
static const char *variable_in(char *const *environment, const char *name_and_equals)
{
    const char *value = NULL;
    for (; environment && *environment; environment++) {
        if (fg_starts_with(*environment, name_and_equals))
            value = *environment + strlen(name_and_equals);
    }
    return value;
}

/* What was done to the variables that the shim needs, or NULL. */
static const char *change_to_variables(char *const *environment)
{
    const char *preload = variable_in(environment, "LD_PRELOAD=");
    const char *out = variable_in(environment, "FORKGUARD_OUT=");
    if (!preload || !*preload)
        return "removed LD_PRELOAD";
    if (!strstr(preload, SHIM_NAME))
        return "replaced LD_PRELOAD";
    return out && *out ? NULL : "removed FORKGUARD_OUT";
}

/* After a change of user, the shim's file may no longer be readable. */
static __attribute__((noinline)) bool is_shim_unreadable(char *const *environment)
{
    const char *preload = variable_in(environment, "LD_PRELOAD=");
    const char *end = strstr(preload, SHIM_NAME), *start = end;
    while (start > preload && !strchr(": ", start[-1]))
        start--;
    char shim[512];
    struct fg_text path = FG_TEXT(shim);
    fg_text_add_bytes(&path, start, (size_t)(end - start) + strlen(SHIM_NAME));
    return syscall(SYS_faccessat, AT_FDCWD, shim, R_OK) != 0 && errno == EACCES;
}

static __attribute__((noinline)) bool is_static(const char *path)
{
    Elf64_Ehdr header;
    Elf64_Phdr segments[MAX_SEGMENTS];
    const int fd = fg_open(path, O_RDONLY);
    if (fd < 0)
        return false;
    const bool is_read =
        fg_read_at(fd, &header, sizeof header, 0) == sizeof header &&
        memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 && header.e_ident[EI_CLASS] == ELFCLASS64 &&
        fg_read_at(fd, segments, sizeof segments, header.e_phoff) == sizeof segments;
    fg_close(fd);
    for (size_t i = 0; is_read && i < MAX_SEGMENTS && i < header.e_phnum; i++) {
        if (segments[i].p_type == PT_INTERP)
            return false;
    }
    return is_read && !fg_starts_with(fg_basename(path), "ld-");
}

/* Why the program will not be guarded, or NULL. forkguard/launch/command.py makes the same checks
 * for the first command, with the same wording. */
static const char *unguarded_reason(const char *path, const struct stat *status,
                                    char *const *environment)
{
    const uid_t user = (uid_t)syscall(SYS_getuid);
    if (change_to_variables(environment))
        return "was started without forkguard's variables";
    if ((status->st_mode & S_ISUID) && status->st_uid != user)
        return "is setuid";
    if ((status->st_mode & S_ISGID) && status->st_gid != (gid_t)syscall(SYS_getgid))
        return "is setgid";
    if (is_static(path))
        return "is statically linked";
    return user != 0 && is_shim_unreadable(environment)
               ? "runs as a user who cannot read forkguard's files"
               : NULL;
}

/* The program that makes the call: "env", "bash wrapper.sh", "python3.11 at train.py:9". */
static __attribute__((noinline)) void describe_caller(char *into, size_t size)
{
    char buffer[512];
    struct fg_text description = fg_text_over(into, size), *text = &description;
    fg_read_link("/proc/self/exe", buffer, sizeof buffer);
    fg_text_add(text, fg_basename(buffer));
    if (fg_python.start && fg_process.pid == fg_pid()) {
        const struct fg_held held = fg_lock();
        const struct fg_frame *where = &fg_blame_now()->where;
        const bool has_line = where->file[0];
        if (has_line)
            fg_text_format(text, " at %s:%d", fg_basename(where->file), where->line);
        fg_unlock(&held);
        if (has_line)
            return;
    }
    /* Arguments may hold secrets, so name only an interpreter's script, if it is a real file. */
    const bool is_interpreter = fg_python.start || fg_ends_with(buffer, "sh");
    memset(buffer, 0, sizeof buffer);
    fg_read_file("/proc/self/cmdline", buffer, sizeof buffer - 1);
    const char *script = buffer + strlen(buffer) + 1;
    struct stat status;
    if (is_interpreter && fg_stat(script, &status) && S_ISREG(status.st_mode))
        fg_text_format(text, " %s", fg_basename(script));
}

/* The unguarded program's role in the job. forkguard/diagnosis/unseen.py evaluates it. */
struct role {
    bool replaces; /* It replaces a guarded program in the same process. */
    bool has_rank; /* Its environment names a rank. */
    bool is_rank;  /* A launcher started it, or the program that it replaces. */
    int rank;      /* the rank whose main program it may be, or -1 */
    enum fg_command_kind kind;
};

static struct role role_of(const struct fg_exec *exec, const char *program)
{
    const int rank = fg_process.place.rank;
    const bool replaces = !exec->makes_child && fg_process.pid == fg_pid() && !fg_process.is_forked;
    const bool has_rank = fg_rank_is_in(exec->environment);
    if (!replaces && rank >= 0 && fg_has_job_library()) /* a helper of the rank's own program */
        return (struct role){.has_rank = has_rank, .rank = -1, .kind = FG_COMMAND_TOOL};

    /* A program that sets a rank variable for itself is no launcher. */
    const bool is_new_rank = rank < 0 && has_rank && !fg_rank_is_in(environ);
    const bool is_rank = is_new_rank || (replaces && fg_is_rank_leader());
    return (struct role){replaces, has_rank, is_rank, rank,
                         fg_command_kind(program, exec->arguments)};
}

static __attribute__((noinline)) void write_record(int fd, const struct fg_exec *exec,
                                                   const char *program, const char *reason,
                                                   const char *caller, const struct role *role)
{
    char line[RECORD_SIZE];
    struct fg_text json = FG_TEXT(line);
    fg_record_open(&json, "unguarded");
    fg_json_number(&json, "format", FG_RECORD_FORMAT);
    fg_json_string(&json, "run", fg_settings.run);
    fg_json_string(&json, "host", fg_process.host);
    fg_json_number(&json, "pid", fg_pid());
    fg_json_number(&json, "rank", role->rank);
    fg_json_bool(&json, "is_helper", !role->replaces);
    fg_json_bool(&json, "has_rank", role->has_rank);
    fg_json_bool(&json, "is_rank", role->is_rank);
    fg_json_string(&json, "kind", kind_names[role->kind]);
    fg_json_string(&json, "reason", reason);
    fg_json_string(&json, "change", change_to_variables(exec->environment));
    fg_json_string(&json, "call", exec->call);
    fg_json_string(&json, "caller", caller);
    fg_json_string(&json, "program", program);
    fg_record_end(&json);
    syscall(SYS_write, fd, json.data, json.length);
}

/* The file's name is a hash of its content, so the same call in a loop leaves only one file. */
static int create_record_file(const char *program, const struct role *role,
                              struct fg_exec_record *record)
{
    struct fg_text path = FG_TEXT(record->path);
    const bool has_directory = fg_records_directory(&path);
    uint64_t name = fg_hash_string(FG_HASH_START, program);
    name = fg_hash_number(fg_hash_number(name, (uint64_t)role->rank), role->kind);
    name = fg_hash_number(name, role->is_rank << 2 | role->has_rank << 1 | role->replaces);
    fg_records_begin_name(&path);
    fg_text_format(&path, "unguarded-%016lx.jsonl", name);

    /* Past a limit on file size the write would raise SIGXFSZ, and signals are not blocked here. */
    struct rlimit size_limit = {0};
    syscall(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &size_limit);
    const bool can_write =
        has_directory && fg_text_room(&path) && size_limit.rlim_cur >= RECORD_SIZE;
    return can_write ? fg_open(record->path, O_WRONLY | O_CREAT | O_EXCL) : -1;
}

void fg_exec_begin(const struct fg_exec *exec, struct fg_exec_record *record)
{
    record->path[0] = '\0';
    /* install() makes no promise about other programs. */
    if (!fg_settings.is_enabled || !fg_settings.is_preloaded || !fg_settings.out[0] ||
        !exec->program || !fg_is_memory_trusted())
        return;

    const int caller_errno = errno;
    char found[512];
    struct fg_text path = FG_TEXT(found);
    struct stat status;
    const char *reason = fg_exec_target_find(exec->program, exec->searches_path, &path, &status)
                             ? unguarded_reason(found, &status, exec->environment)
                             : NULL;
    if (reason) {
        const struct role role = role_of(exec, found);
        const int fd = create_record_file(found, &role, record);
        if (fd >= 0) {
            char caller[96];
            describe_caller(caller, sizeof caller);
            write_record(fd, exec, found, reason, caller, &role);
            fg_close(fd);
        } else {
            record->path[0] = '\0';
        }
    }
    errno = caller_errno;
}

void fg_exec_failed(const struct fg_exec_record *record)
{
    const int failure = errno;
    if (record->path[0])
        syscall(SYS_unlinkat, AT_FDCWD, record->path, 0);
    errno = failure;
}
