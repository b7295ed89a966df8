/* The `forkguard` command. It is not part of the shim.
 *
 * It runs in the job's environment, so it is written in C. A console script would start Python with
 * the job's PYTHONPATH, PYTHONHOME and sitecustomize, and a shell script would drop variables. */
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#define FAILURE_STATUS 125

/* Python sets these two signals to ignored as it starts, so pass it their original state for the
 * job to inherit. The mask has the format of SigIgn in /proc/PID/status. */
static unsigned ignored_signals(void)
{
    const int numbers[] = {SIGPIPE, SIGXFSZ};
    unsigned mask = 0;
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction action;
        if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler == SIG_IGN)
            mask |= 1u << (numbers[i] - 1);
    }
    return mask;
}

/* Returns the Python that the installer put in the script's #! line, or NULL if that names sh or
 * env. The path may contain spaces, and options may follow it. */
static char *shebang_python(char *line)
{
    char *path = strchr(line, '/'), *name = strrchr(line, '/');
    if (!path || strncmp(name, "/python", strlen("/python")) != 0)
        return NULL;
    name[strcspn(name, " \n")] = '\0';
    return path;
}

static int fail(const char *what, const char *path)
{
    fprintf(stderr, "forkguard: %s %s: %s. Install it again, or use python -m forkguard\n", what,
            path, strerror(errno));
    return FAILURE_STATUS;
}

int main(int argc, char **argv)
{
    char directory[PATH_MAX], script[PATH_MAX + 32], fallback[PATH_MAX + 32], line[PATH_MAX] = "";
    if (!realpath((const char *)getauxval(AT_EXECFN), directory))
        return fail("cannot find", "its own file");
    *strrchr(directory, '/') = '\0';
    snprintf(script, sizeof script, "%s/forkguard-start.py", directory);
    snprintf(fallback, sizeof fallback, "%s/python3", directory);

    FILE *file = fopen(script, "re");
    if (!file || !fgets(line, sizeof line, file))
        return fail("cannot read", script);
    fclose(file);

    char option[32];
    snprintf(option, sizeof option, "-Xignored_signals=%x", ignored_signals());
    char *const prefix[] = {shebang_python(line), "-I", "-S", option, script};
    char **arguments = calloc((size_t)argc + sizeof prefix / sizeof *prefix + 1, sizeof *arguments);
    if (!arguments)
        return fail("cannot start", script);
    memcpy(mempcpy(arguments, prefix, sizeof prefix), argv + 1, (size_t)argc * sizeof *argv);

    if (prefix[0])
        execv(prefix[0], arguments);
    arguments[0] = fallback; /* This works in a virtual environment, even a moved one. */
    execv(fallback, arguments);
    return fail("cannot start", prefix[0] ? prefix[0] : fallback);
}
