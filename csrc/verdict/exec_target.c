#include "verdict/exec_target.h"

#include <elf.h>
#include <fcntl.h>
#include <string.h>

#include "stacks/python/interpreter.h"

#define MAX_OWN_ARGUMENTS 64

static bool is_program(const char *path, struct stat *status)
{
    return fg_stat(path, status) && S_ISREG(status->st_mode) &&
           syscall(SYS_faccessat, AT_FDCWD, path, X_OK) == 0;
}

static const char *search_path(void)
{
    return fg_getenv("PATH") ?: "/bin:/usr/bin";
}

bool fg_exec_target_find(const char *name, bool searches_path, struct fg_text *path,
                         struct stat *status)
{
    const char *rest = searches_path && !strchr(name, '/') ? search_path() : NULL;
    do {
        const size_t length = rest ? strcspn(rest, ":") : 0;
        path->length = 0;
        fg_text_add_bytes(path, rest ? rest : "", length);
        fg_text_format(path, length ? "/%s" : "%s", name);
        if (is_program(path->data, status))
            return true;
        rest = rest && rest[length] ? rest + length + 1 : NULL;
    } while (rest);
    return false;
}

static bool can_be_loaded(const char *path, bool falls_back_on_shell)
{
    char head[256];
    struct stat status;
    if (!fg_read_file(path, head, sizeof head)) /* A program need not be readable. */
        return falls_back_on_shell || (fg_stat(path, &status) && status.st_size > 0);
    if (!fg_starts_with(head, "#!"))
        return falls_back_on_shell || fg_starts_with(head, ELFMAG);
    char *interpreter = head + 2 + strspn(head + 2, " \t");
    interpreter[strcspn(interpreter, " \t\n")] = '\0';
    return is_program(interpreter, &status);
}

const char *fg_exec_target_resolve(const char *name, bool searches_path)
{
    static char found[FG_PATH_SIZE];
    struct fg_text path = FG_TEXT(found);
    struct stat status;
    const bool is_found = fg_exec_target_find(name, searches_path, &path, &status);
    return is_found && can_be_loaded(found, searches_path) ? found : NULL;
}

static bool is_same_file(const char *one, const char *other)
{
    struct stat a, b;
    return fg_stat(one, &a) && fg_stat(other, &b) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/* What a Python command line runs. */
struct python_command {
    char option; /* 'm', 'c', or 0 for a script */
    const char *name;
};

static struct python_command parse_python_command(char *const *arguments)
{
    for (char *const *at = arguments && *arguments ? arguments + 1 : NULL; at && *at; at++) {
        if (**at != '-')
            return (struct python_command){0, *at};
        const char *option = (*at)[1] == '-' ? NULL : strpbrk(*at, "cmWX");
        if (!option)
            continue;
        const char *value = option[1] ? option + 1 : *++at;
        if (!value)
            break;
        /* "python -m mpi4py" is a wrapper: the real program follows. */
        const bool is_runner = strcmp(value, "mpi4py") == 0 || strcmp(value, "mpi4py.run") == 0;
        if (*option == 'c' || (*option == 'm' && !is_runner))
            return (struct python_command){*option, value};
    }
    return (struct python_command){0};
}

static struct python_command own_python_command(void)
{
    static char line[16 * 1024];
    static char *arguments[MAX_OWN_ARGUMENTS + 1];
    memset(line, 0, sizeof line);
    fg_read_file("/proc/self/cmdline", line, sizeof line - 1);
    size_t count = 0;
    for (char *at = line; *at && count < MAX_OWN_ARGUMENTS; at += strlen(at) + 1)
        arguments[count++] = at;
    arguments[count] = NULL;
    return parse_python_command(arguments);
}

static char scratch[2 * FG_PATH_SIZE];

/* Under -m, sys.argv[0] is the module's file. */
static bool is_file_of_module(const char *file, const char *module)
{
    static const char *const endings[] = {".py", "/__main__.py"};
    for (size_t i = 0; i < FG_COUNT(endings); i++) {
        struct fg_text text = FG_TEXT(scratch);
        fg_text_add(&text, "/");
        for (const char *letter = module; *letter; letter++)
            fg_text_add_bytes(&text, *letter == '.' ? "/" : letter, 1);
        fg_text_add(&text, endings[i]);
        if (fg_ends_with(file, scratch) || strcmp(file, scratch + 1) == 0)
            return true;
    }
    return false;
}

static bool is_same_command(struct python_command own, struct python_command next)
{
    if (!own.name || !next.name)
        return false;
    if (own.option == 'm' && !next.option)
        return is_file_of_module(next.name, own.name);
    if (own.option || next.option)
        return own.option == next.option && strcmp(own.name, next.name) == 0;
    FG_FORMAT(scratch, "%s/%s", own.name[0] == '/' ? "" : fg_python_start_directory(), own.name);
    return is_same_file(scratch, next.name);
}

static bool is_python(const char *path)
{
    return fg_starts_with(fg_basename(path), "python");
}

bool fg_exec_target_is_this_program(const char *path, char *const *arguments)
{
    const bool is_same_binary = is_same_file("/proc/self/exe", path);
    fg_read_link("/proc/self/exe", scratch, sizeof scratch);
    if (!fg_python.start || !is_python(scratch))
        return is_same_binary;
    const bool runs_python = is_same_binary || is_python(path);
    return is_same_command(own_python_command(), runs_python ? parse_python_command(arguments)
                                                             : (struct python_command){0, path});
}
