/* Ways for a C program to hang, with rank 1 as the odd one. Usage: mpi_stall WAY
 * Comments mark the lines that a report should name. */

#include "short_limit.h"

#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static int rank, size, value, is_done, shared;
static MPI_Comm pair;
static MPI_Request requests[2];
static MPI_File file;
static MPI_Win window;

static void load_batch(void)
{
    if (rank == 1)
        pause(); /* blame */
}

static void prepare_step(void)
{
    load_batch(); /* outer frame */
}

/* Ranks 2 and 3 are idle too, but on another communicator, where nobody waits for them. */
void pairs(void)
{
    prepare_step();
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, pair); /* pairs waits */
    pause();
}

void message(void)
{
    prepare_step();
    MPI_Irecv(&value, 1, MPI_INT, 1, 0, WORLD, requests); /* message posts */
    MPI_Wait(requests, MPI_STATUS_IGNORE);                /* message waits */
}

void persistent(void)
{
    MPI_Recv_init(&value, 1, MPI_INT, 1, 0, WORLD, requests);
    prepare_step();
    MPI_Start(requests);                   /* persistent posts */
    MPI_Wait(requests, MPI_STATUS_IGNORE); /* persistent waits */
}

/* Rank 2 sends its message, and is idle as well. */
static void receive_from_rank_2(void)
{
    prepare_step();
    if (rank == 2) {
        MPI_Send(&value, 1, MPI_INT, 0, 0, WORLD);
        pause();
    }
    MPI_Irecv(&shared, 1, MPI_INT, 2, 0, WORLD, &requests[0]);
}

void wait_all(void)
{
    receive_from_rank_2();
    MPI_Irecv(&value, 1, MPI_INT, 1, 0, WORLD, &requests[1]); /* wait_all posts */
    MPI_Waitall(2, requests, (MPI_Status[2]){0});             /* wait_all waits */
}

void test_loop(void)
{
    prepare_step();
    MPI_Ibarrier(WORLD, requests); /* test_loop posts */
    while (!is_done)
        MPI_Test(requests, &is_done, MPI_STATUS_IGNORE); /* test_loop waits */
}

void probe_loop(void)
{
    prepare_step();
    for (; !is_done; usleep(1000))
        MPI_Iprobe(1, 0, WORLD, &is_done, MPI_STATUS_IGNORE); /* probe_loop waits */
}

/* In these two, the last poll before each sleep is of a request that has finished. */

void test_each(void)
{
    receive_from_rank_2();
    MPI_Irecv(&value, 1, MPI_INT, 1, 0, WORLD, &requests[1]); /* test_each posts */
    for (;; usleep(1000)) {
        for (int i = 1; i >= 0; i--)
            MPI_Test(&requests[i], &is_done, MPI_STATUS_IGNORE); /* test_each waits */
    }
}

void probe_and_test(void)
{
    receive_from_rank_2();
    for (;; usleep(1000)) {
        MPI_Iprobe(1, 0, WORLD, &is_done, MPI_STATUS_IGNORE);
        MPI_Test(requests, &is_done, MPI_STATUS_IGNORE);
    }
}

/* Rank 2 never sends this message, but rank 0 asks for it only once. */
void test_once_then_loop(void)
{
    receive_from_rank_2();
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    MPI_Irecv(&shared, 1, MPI_INT, 2, 0, WORLD, &requests[0]);
    MPI_Irecv(&value, 1, MPI_INT, 1, 0, WORLD, &requests[1]);
    MPI_Test(&requests[0], &is_done, MPI_STATUS_IGNORE);
    for (;; usleep(150000))
        MPI_Test(&requests[1], &is_done, MPI_STATUS_IGNORE);
}

/* Ranks 1 and 2 could each end this loop. Rank 3 could not. */
void poll_two_ranks(void)
{
    if (rank)
        pause();
    MPI_Irecv(&value, 1, MPI_INT, 1, 0, WORLD, requests);
    for (;;) {
        MPI_Test(requests, &is_done, MPI_STATUS_IGNORE);
        MPI_Iprobe(2, 0, WORLD, &is_done, MPI_STATUS_IGNORE);
    }
}

/* A dump does not list the messages of a rank that has this many peers. */
static void use_many_channels(void)
{
    for (int i = 0; i < 130; i++) {
        MPI_Comm alone;
        MPI_Comm_dup(MPI_COMM_SELF, &alone);
        MPI_Sendrecv_replace(&value, 1, MPI_INT, 0, 0, 0, 0, alone, MPI_STATUS_IGNORE);
    }
}

void sender_has_many_peers(void)
{
    if (rank == 2)
        use_many_channels();
    wait_all();
}

void culprit_has_many_peers(void)
{
    if (rank == 1)
        use_many_channels();
    wait_all();
}

void all_have_many_peers(void)
{
    use_many_channels();
    wait_all();
}

/* Rank 2 has taken the message, without naming its sender. */
void taken_from_any_source(void)
{
    prepare_step();
    if (rank == 2) {
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
        pause();
    }
    MPI_Issend(&shared, 1, MPI_INT, 2, 0, WORLD, &requests[0]);
    MPI_Issend(&value, 1, MPI_INT, 1, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
}

void received_from_any_source(void)
{
    prepare_step();
    if (rank == 2) {
        MPI_Send(&value, 1, MPI_INT, 0, 0, WORLD);
        pause();
    }
    MPI_Irecv(&shared, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, &requests[0]);
    MPI_Irecv(&value, 1, MPI_INT, 1, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
}

/* Rank 0 waits for this many messages that rank 2 has sent, and then for one from rank 1. */
static void wait_for_many(int count)
{
    static MPI_Request many[302];
    static int values[302];
    prepare_step();
    if (rank == 2) {
        for (int i = 0; i < count; i++)
            MPI_Send(&value, 1, MPI_INT, 0, 0, WORLD);
        pause();
    }
    for (int i = 0; i <= count; i++)
        MPI_Irecv(&values[i], 1, MPI_INT, i < count ? 2 : 1, 0, WORLD, &many[i]);
    many[count + 1] = MPI_REQUEST_NULL;
    MPI_Waitall(count + 2, many, (MPI_Status[302]){0});
}

void many_requests(void)
{
    wait_for_many(250);
}

void too_many_requests(void)
{
    wait_for_many(300);
}

/* Each of the requests that rank 0 waits for is older than many that are still open. */
void old_requests(void)
{
    static MPI_Request all[1000];
    static int values[1000];
    if (rank)
        pause();
    for (int i = 0; i < 1000; i++)
        MPI_Irecv(&values[i], 1, MPI_INT, i < 250 ? 1 : 2, 0, WORLD, &all[i]);
    MPI_Waitall(250, all, (MPI_Status[250]){0});
}

static int ignore_query(void *state, MPI_Status *status)
{
    return (void)state, (void)status, MPI_SUCCESS;
}

static int ignore_free(void *state)
{
    return (void)state, MPI_SUCCESS;
}

static int ignore_cancel(void *state, int is_complete)
{
    return (void)state, (void)is_complete, MPI_SUCCESS;
}

/* Only rank 0 itself could complete the second request. */
void own_request(void)
{
    receive_from_rank_2();
    MPI_Grequest_start(ignore_query, ignore_free, ignore_cancel, NULL, &requests[1]);
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
}

/* MPICH gives this request the handle of the one that has finished. */
void own_request_alone(void)
{
    receive_from_rank_2();
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    MPI_Grequest_start(ignore_query, ignore_free, ignore_cancel, NULL, requests);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
}

void write_all(void)
{
    prepare_step();
    MPI_File_write_ordered(file, &value, 1, MPI_INT, MPI_STATUS_IGNORE); /* write_all waits */
}

void fence(void)
{
    prepare_step();
    MPI_Win_fence(0, window); /* fence waits */
}

/* Rank 0, whose memory it is, takes no part. */
void lock(void)
{
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Put(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
        MPI_Win_flush(0, window);
    }
    MPI_Barrier(WORLD);
    prepare_step();
    if (rank == 2) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Put(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Recv(&value, 1, MPI_INT, 2, 0, WORLD, MPI_STATUS_IGNORE);
}

void wrong_tag(void)
{
    if (rank == 0)
        MPI_Send(&value, 1, MPI_INT, 1, 5, WORLD);
    if (rank == 1)
        MPI_Recv(&value, 1, MPI_INT, 0, 6, WORLD, MPI_STATUS_IGNORE); /* wrong_tag differs */
}

void wrong_root(void)
{
    static int values[1 << 18];
    MPI_Bcast(values, 1 << 18, MPI_INT, rank == 1, WORLD); /* wrong_root differs */
}

void ring(void)
{
    MPI_Ssend(&value, 1, MPI_INT, (rank + 1) % size, 0, WORLD); /* ring differs */
}

/* These two finish. */

void wrong_type(void)
{
    const MPI_Datatype type = rank == 1 ? MPI_FLOAT : MPI_INT;
    value = 1;
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, type, MPI_SUM, WORLD); /* wrong_type differs */
}

void healthy(void)
{
    lift_limit();
    value = rank + 1;
    MPI_Iallreduce(&value, &shared, 1, MPI_INT, MPI_SUM, WORLD, requests);
    while (!is_done)
        MPI_Test(requests, &is_done, MPI_STATUS_IGNORE);
    MPI_Win_fence(0, window);
    MPI_Get(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    MPI_File_write_ordered(file, &value, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_Sendrecv_replace(&value, 1, MPI_INT, (rank + 1) % size, 0, MPI_ANY_SOURCE, MPI_ANY_TAG,
                         WORLD, MPI_STATUS_IGNORE);
    printf("sum %d\n", value);
}

int main(int count, char **arguments)
{
    lift_limit();
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    MPI_Comm_split(WORLD, rank / 2, -rank, &pair);
    const int has_windows = !getenv("NO_WINDOWS");
    if (has_windows) {
        MPI_File_open(WORLD, "data", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
        MPI_Win_create(&shared, sizeof shared, 1, MPI_INFO_NULL, WORLD, &window);
    }
    MPI_Barrier(WORLD);
    apply_limit();
    ((void (*)(void))dlsym(RTLD_DEFAULT, arguments[1]))();
    MPI_Barrier(WORLD);
    lift_limit();
    if (has_windows) {
        MPI_Win_free(&window);
        MPI_File_close(&file);
    }
    return MPI_Finalize();
}
