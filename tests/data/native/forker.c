/* Every way in which native code can fork. Each function returns 0, or the errno of a failure. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <pty.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

pid_t __fork(void);

static int reap(pid_t child)
{
    if (child == 0)
        _exit(0);
    return child < 0 || waitpid(child, NULL, 0) < 0 ? errno : 0;
}

int by_fork(void)
{
    return reap(fork());
}

int by_alias(void)
{
    return reap(__fork());
}

int by_forkpty(void)
{
    int master;
    return reap(forkpty(&master, NULL, NULL, NULL));
}

/* No wrapper can see this one. */
int by_libc_internals(void)
{
    pid_t (*internal_fork)(void) = dlsym(RTLD_DEFAULT, "__libc_fork");
    return reap(internal_fork());
}

static int result;

static void on_signal(int number)
{
    (void)number;
    result = by_fork();
}

int by_signal_handler(void)
{
    signal(SIGUSR1, on_signal);
    raise(SIGUSR1);
    return result;
}

static void *fork_on_thread(void *unused)
{
    result = by_fork();
    return unused;
}

int by_thread_with_small_stack(void)
{
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN);
    pthread_create(&thread, &attributes, fork_on_thread, NULL);
    pthread_join(thread, NULL);
    return result;
}

static void do_nothing(void)
{
}

int register_handlers(void)
{
    return pthread_atfork(do_nothing, NULL, do_nothing);
}
