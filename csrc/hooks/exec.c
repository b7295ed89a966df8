#include "exec.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lifecycle.h"
#include "process.h"
#include "program.h"
#include "records.h"
#include "settings.h"

#define MAX_SEGMENTS 8 /* PT_INTERP comes before the loadable ones. */

static bool keeps_shim(char *const *environment)
{
    bool is_preloaded = false, has_directory = false;
    for (; environment && *environment; environment++) {
        is_preloaded |=
            fg_starts_with(*environment, "LD_PRELOAD=") && strstr(*environment, "libforkguard.so");
        has_directory |= fg_starts_with(*environment, "FORKGUARD_OUT=");
    }
    return is_preloaded && has_directory;
}

static bool is_static(const char *path)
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

/* In the words of forkguard/launch/command.py, which asks the same of the first command. */
static const char *obstacle(const char *path, const struct stat *status, char *const *environment)
{
    if (!keeps_shim(environment))
        return "was started without forkguard's variables";
    if ((status->st_mode & S_ISUID) && status->st_uid != (uid_t)syscall(SYS_getuid))
        return "is setuid";
    if ((status->st_mode & S_ISGID) && status->st_gid != (gid_t)syscall(SYS_getgid))
        return "is setgid";
    return is_static(path) ? "is statically linked" : NULL;
}

/* The file is named after what it says, so a loop of such calls leaves one. */
static void write_note(const char *program, const char *reason, struct fg_exec_note *note)
{
    const bool replaces = fg_process.pid == fg_pid() && !fg_process.is_forked;
    const int rank = replaces ? fg_process.place.rank : -1;

    char line[1536];
    struct fg_text json = FG_TEXT(line);
    fg_record_open(&json, "unguarded");
    fg_json_number(&json, "format", FG_RECORD_FORMAT);
    fg_json_string(&json, "run", fg_settings.run);
    fg_json_string(&json, "host", fg_process.host);
    fg_json_number(&json, "pid", fg_pid());
    fg_json_number(&json, "rank", rank);
    fg_json_bool(&json, "is_helper", !replaces);
    fg_json_string(&json, "reason", reason);
    fg_json_string(&json, "program", program);
    fg_record_end(&json);

    struct fg_text path = FG_TEXT(note->path);
    fg_text_add(&path, fg_settings.out);
    fg_text_add(&path, "/unguarded-");
    const uint64_t name = fg_hash_string(fg_hash_string(FG_HASH_START, fg_settings.run), program);
    fg_text_hex(&path, fg_hash_number(name, (uint64_t)rank << 1 | replaces), 16);
    fg_text_add(&path, ".jsonl");

    /* Past a limit on file size the write would raise SIGXFSZ, and signals are not blocked here. */
    struct rlimit size_limit = {0};
    syscall(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &size_limit);
    const bool can_write = fg_text_room(&path) && size_limit.rlim_cur >= json.length;
    const int fd = can_write ? fg_open(note->path, O_WRONLY | O_CREAT | O_EXCL) : -1;
    if (fd < 0) {
        note->path[0] = '\0';
        return;
    }
    syscall(SYS_write, fd, json.data, json.length);
    fg_close(fd);
}

void fg_exec_begin(const char *program, bool searches_path, char *const *environment,
                   struct fg_exec_note *note)
{
    note->path[0] = '\0';
    fg_process_ending();
    /* install() makes no promise about other programs. */
    if (!fg_settings.is_enabled || !fg_settings.is_preloaded || !fg_settings.out[0] || !program ||
        !fg_is_memory_trusted())
        return;

    char found[512];
    struct fg_text path = FG_TEXT(found);
    struct stat status;
    const char *reason = fg_program_find(program, searches_path, &path, &status)
                             ? obstacle(found, &status, environment)
                             : NULL;
    if (reason)
        write_note(found, reason, note);
}

void fg_exec_failed(const struct fg_exec_note *note)
{
    const int failure = errno;
    if (note->path[0])
        syscall(SYS_unlinkat, AT_FDCWD, note->path, 0);
    errno = failure;
}
