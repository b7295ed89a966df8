package main

/*
#include <sys/wait.h>
#include <unistd.h>

static int fork_and_wait(void)
{
    int status = 0;
    if (fork() == 0)
        _exit(3);
    wait(&status);
    return WEXITSTATUS(status);
}
*/
import "C"
import "fmt"

func init() {
	fmt.Println("forked in C:", C.fork_and_wait())
}
