/* A child takes a mutex that another thread of its parent held at the fork. */
#include <pthread.h>
#include <semaphore.h>
#include <sys/wait.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static sem_t is_held;

static void *hold(void *unused)
{
    pthread_mutex_lock(&mutex);
    sem_post(&is_held);
    pause();
    return unused;
}

int main(void)
{
    pthread_t thread;
    sem_init(&is_held, 0, 0);
    pthread_create(&thread, NULL, hold, NULL); /* armed */
    sem_wait(&is_held);
    if (fork() == 0)                       /* blame */
        _exit(pthread_mutex_lock(&mutex)); /* tripped */
    return wait(NULL) < 0;
}
