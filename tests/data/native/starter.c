/* starter CALL PROGRAM...: runs the program as a child, by that call, with LD_PRELOAD removed. */
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#ifdef OLD_POSIX_SPAWN
__asm__(".symver posix_spawn, posix_spawn@GLIBC_2.2.5");
#endif

extern char **environ;

int main(int count, char **words)
{
    pid_t child;
    int status = 1;
    if (count < 3)
        return 2;
    unsetenv("LD_PRELOAD");
    if (strcmp(words[1], "system") == 0)
        return system(words[2]) != 0;
    if (strcmp(words[1], "popen") == 0)
        return pclose(popen(words[2], "w")) != 0;
    const int failure = strcmp(words[1], "posix_spawn") == 0
                            ? posix_spawn(&child, words[2], NULL, NULL, words + 2, environ)
                            : posix_spawnp(&child, words[2], NULL, NULL, words + 2, environ);
    return failure || waitpid(child, &status, 0) != child || status;
}
