/* Parallel regions of several kinds. As a program, it runs one, forks, and runs one in the child.
 */
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

/* Each member adds its own share, so a smaller team than was asked for gives a wrong sum. */
int sum_by_shares(int team)
{
    int total = 0;
#pragma omp parallel num_threads(team) reduction(+ : total) /* region */
    total += omp_get_thread_num() + 1;
    return total;
}

int dynamic_loop(int team)
{
    int marks[8] = {0};
#pragma omp parallel for num_threads(team) schedule(dynamic)
    for (int i = 0; i < 8; i++)
        marks[i] = 1;
    return marks[7];
}

int sections(int team)
{
    int one = 0, two = 0;
#pragma omp parallel sections num_threads(team)
    {
#pragma omp section
        one = 1;
#pragma omp section
        two = 2;
    }
    return one + two;
}

/* The inner region starts threads of its own, and does not use the pool. */
int nested(int team)
{
    int total = 0;
#pragma omp parallel num_threads(1)
    total = sum_by_shares(team);
    return total;
}

int main(void)
{
    int status = sum_by_shares(3);
    if (fork() == 0) /* blame */
        _exit(sum_by_shares(3) != 6);
    return wait(&status) < 0 || status != 0;
}
