/* The `forkguard` command. It is no part of the shim.
 *
 * It stands in front of a job, in the job's environment. A console script would start Python with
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

/* Python ignores these two as it starts, and then cannot tell what the job should inherit. The
 * mask is written as SigIgn is in /proc. */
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

/* The installer has put its Python in the script's first line, unless it wrote a line for sh or
 * env there. Options may follow the path, which may hold spaces. */
static char *named_python(char *line)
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

int main(int count, char **words)
{
    char directory[PATH_MAX], script[PATH_MAX + 32], neighbour[PATH_MAX + 32], line[PATH_MAX] = "";
    if (!realpath((const char *)getauxval(AT_EXECFN), directory))
        return fail("cannot find", "its own file");
    *strrchr(directory, '/') = '\0';
    snprintf(script, sizeof script, "%s/forkguard-start.py", directory);
    snprintf(neighbour, sizeof neighbour, "%s/python3", directory);

    FILE *file = fopen(script, "re");
    if (!file || !fgets(line, sizeof line, file))
        return fail("cannot read", script);
    fclose(file);

    char option[32];
    snprintf(option, sizeof option, "-Xignored_signals=%x", ignored_signals());
    char *const ours[] = {named_python(line), "-I", "-S", option, script};
    char **arguments = calloc((size_t)count + sizeof ours / sizeof *ours + 1, sizeof *arguments);
    if (!arguments)
        return fail("cannot start", script);
    memcpy(mempcpy(arguments, ours, sizeof ours), words + 1, (size_t)count * sizeof *words);

    if (ours[0])
        execv(ours[0], arguments);
    arguments[0] = neighbour; /* as in a virtual environment, even one that has been moved */
    execv(neighbour, arguments);
    return fail("cannot start", ours[0] ? ours[0] : neighbour);
}
