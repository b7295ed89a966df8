/* Forks in hostile places: stress CASE SEED COUNT. A program, or a library whose main Python calls.
 *
 * Each case makes COUNT forks in this process, and checks that every child ended as it should.
 * FABRIC names a library to load first, ARM its function that registers a fork handler, and
 * LIBRARIES a prefix of copies of this file, built with -DPLUGIN, to load and unload. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))
#define CHILDS_STATUS 42

static void fail(const char *condition)
{
    dprintf(2, "stress: %s is false: %m\n", condition);
    _exit(1);
}

static void reap(pid_t child)
{
    int status;
    CHECK(child > 0);
    while (waitpid(child, &status, 0) < 0)
        CHECK(errno == EINTR);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == CHILDS_STATUS);
}

__attribute__((noipa)) static void fork_once(void)
{
    const pid_t child = fork();
    if (child == 0)
        _exit(CHILDS_STATUS);
    reap(child);
}

#ifdef PLUGIN

static void linger(void)
{
    usleep(10000);
}

__attribute__((constructor, destructor)) static void arrive_or_leave(void)
{
    if (getenv("PLUGIN_FORKS"))
        fork_once();
    if (getenv("PLUGIN_REGISTERS"))
        pthread_atfork(linger, NULL, NULL);
}

#else

#define FORKERS 16
#define PLUGINS 4
#define MOST_HANDLERS 300
#define DEPTH 10000

static unsigned seed;
static int count, taken;
static volatile bool is_done;

static bool take_turn(void)
{
    return __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED) < count;
}

static void *load_plugin(unsigned number)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%u.so", getenv("LIBRARIES"), number % PLUGINS);
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library);
    return library;
}

static void do_nothing(void)
{
}

static void load_and_unload(unsigned choice)
{
    CHECK(dlclose(load_plugin(choice)) == 0);
}

static void allocate(unsigned choice)
{
    const size_t size = 1 + choice % (1 << 18);
    void *volatile block = malloc(size);
    free(memset(block, 1, size));
}

static void register_handlers(unsigned choice)
{
    static int registered;
    if (__atomic_fetch_add(&registered, 1, __ATOMIC_RELAXED) < MOST_HANDLERS)
        CHECK(pthread_atfork(choice & 1 ? do_nothing : NULL, choice & 2 ? do_nothing : NULL,
                             do_nothing) == 0);
}

static void *keep_disturbing(void *number)
{
    void (*const ways[])(unsigned) = {load_and_unload, load_and_unload, allocate,
                                      register_handlers};
    for (unsigned state = seed * 31 + (unsigned)(size_t)number; !is_done;) {
        ways[rand_r(&state) % 4]((unsigned)rand_r(&state));
        usleep(rand_r(&state) % 500);
    }
    return NULL;
}

/* Some children fork in turn, with whatever the other threads left half done. */
static void *keep_forking(void *number)
{
    for (unsigned state = seed * 37 + (unsigned)(size_t)number; take_turn();) {
        const bool goes_on = rand_r(&state) % 16 == 0;
        const pid_t child = fork();
        if (child == 0 && goes_on)
            fork_once();
        if (child == 0)
            _exit(CHILDS_STATUS);
        reap(child);
    }
    return NULL;
}

/* glibc 2.36 reads a handler from its table after unlocking it, and crashes if the table has just
 * been moved. It never shrinks, so it is grown beforehand. */
static void grow_libcs_table(void)
{
    int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *owner);
    void __cxa_finalize(void *owner);
    static char owner;
    for (int i = 0; i < MOST_HANDLERS + 16; i++)
        CHECK(__register_atfork(NULL, NULL, do_nothing, &owner) == 0);
    __cxa_finalize(&owner);
}

static void among_threads(void)
{
    grow_libcs_table();
    pthread_t threads[FORKERS + 4];
    for (size_t i = FORKERS + 4; i-- > 0;)
        CHECK(!pthread_create(&threads[i], NULL, i < FORKERS ? keep_forking : keep_disturbing,
                              (void *)i));
    for (size_t i = 0; i < FORKERS + 4; i++) {
        is_done = i >= FORKERS;
        pthread_join(threads[i], NULL);
    }
}

static void fork_if_turn(int number)
{
    (void)number;
    const int interrupted_errno = errno;
    if (take_turn())
        fork_once();
    errno = interrupted_errno;
}

/* The signal lands anywhere: in the loader, in the shim, or in another fork. In a process with
 * threads, glibc's fork waits for ever for the locks that the interrupted code holds. */
static void in_signal_handler(void)
{
    signal(SIGALRM, fork_if_turn);
    for (unsigned state = seed; taken < count;) {
        const struct itimerval soon = {.it_value.tv_usec = 1 + rand_r(&state) % 400};
        setitimer(ITIMER_REAL, &soon, NULL);
        load_and_unload((unsigned)rand_r(&state));
        if (take_turn())
            fork_once();
    }
    signal(SIGALRM, SIG_IGN);
}

static void in_constructor(void)
{
    setenv("PLUGIN_FORKS", "1", 1);
    for (int made = 0; made < count; made += 2) /* The destructor forks too. */
        load_and_unload(seed + (unsigned)made / 2);
}

static void fork_unless_nested(void)
{
    static bool is_inside;
    if (is_inside)
        return;
    is_inside = true;
    fork_once();
    is_inside = false;
}

static void in_fork_handler(void)
{
    pthread_atfork(fork_unless_nested, fork_unless_nested, fork_unless_nested);
    for (int made = 0; made < count; made += 3) /* The third handler's fork is the child's. */
        fork_once();
}

static void plainly(void)
{
    while (take_turn())
        fork_once();
}

__attribute__((noipa)) static int descend(int depth)
{
    static volatile int returns;
    if (depth)
        descend(depth - 1);
    else
        plainly();
    return returns++;
}

static void on_deep_stack(void)
{
    descend(DEPTH);
}

static void without_descriptors(void)
{
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, before.rlim_max});
    plainly();
    setrlimit(RLIMIT_NOFILE, &before);
}

static void without_memory(void)
{
    struct rlimit before;
    getrlimit(RLIMIT_AS, &before);
    setrlimit(RLIMIT_AS, &(struct rlimit){0, before.rlim_max});
    plainly();
    setrlimit(RLIMIT_AS, &before);
}

static void *fork_on_thread(void *unused)
{
    plainly();
    return unused;
}

static void run_on_stack(void *(*run)(void *), size_t size)
{
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, size);
    CHECK(pthread_create(&thread, &attributes, run, NULL) == 0);
    pthread_join(thread, NULL);
}

static void on_small_stack(void)
{
    run_on_stack(fork_on_thread, PTHREAD_STACK_MIN);
}

static char *handlers_frame;

/* As a crash reporter starts its debugger. */
static void note_frame_and_fork(int number)
{
    (void)number;
    handlers_frame = __builtin_frame_address(0);
    if (!take_turn())
        return;
    const pid_t child = fork();
    if (child == 0)
        execle("/bin/sh", "sh", "-c", "exit 42", NULL, taken % 2 ? environ : (char *[]){NULL});
    reap(child);
}

/* ROOM bytes lie between the handler's frame and a guard page. The kernel's own part of the stack
 * differs from one processor to the next, so a first signal measures it. */
static void on_small_signal_stack(void)
{
    const size_t guard = 1 << 16, ample = 1 << 16;
    char *const low =
        (char *)mmap(NULL, guard + ample, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + guard;
    CHECK(mprotect(low, ample, PROT_READ | PROT_WRITE) == 0);
    const struct sigaction action = {.sa_handler = note_frame_and_fork, .sa_flags = SA_ONSTACK};
    sigaction(SIGUSR1, &action, NULL);

    CHECK(sigaltstack(&(stack_t){.ss_sp = low, .ss_size = ample}, NULL) == 0);
    taken = count;
    raise(SIGUSR1);
    const size_t size = (size_t)(low + ample - handlers_frame + atoi(getenv("ROOM")));
    CHECK(sigaltstack(&(stack_t){.ss_sp = low, .ss_size = size}, NULL) == 0);
    for (taken = 0; taken < count;)
        raise(SIGUSR1);
}

static void fork_and_leave(int number)
{
    (void)number;
    fork_once();
    _exit(0);
}

__attribute__((noipa)) static void fork_ever_deeper(void)
{
    volatile char frame[200];
    fork_once();
    if (!is_done)
        fork_ever_deeper();
    frame[0] = frame[1];
}

static void *overflow(void *unused)
{
    static char spare[1 << 16];
    CHECK(sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, NULL) == 0);
    fork_ever_deeper();
    return unused;
}

/* The stack runs out inside the deepest call, which is the shim's. A crash reporter then forks. */
static void after_stack_overflow(void)
{
    const struct sigaction action = {.sa_handler = fork_and_leave, .sa_flags = SA_ONSTACK};
    sigaction(SIGSEGV, &action, NULL);
    run_on_stack(overflow, 2 * PTHREAD_STACK_MIN);
}

static long count_lines(const char *path, const char *label)
{
    char line[512];
    long lines = 0, value = -1;
    FILE *file = fopen(path, "r");
    for (; fgets(line, sizeof line, file); lines++)
        if (label && strncmp(line, label, strlen(label)) == 0)
            value = atol(line + strlen(label));
    fclose(file);
    return label ? value : lines;
}

static void print_size(void)
{
    long descriptors = 0;
    DIR *listing = opendir("/proc/self/fd");
    while (readdir(listing))
        descriptors++;
    closedir(listing);
    dprintf(2, "size: %ld descriptors, %ld mappings, %ld KiB mapped, %ld KiB written\n",
            descriptors, count_lines("/proc/self/maps", NULL),
            count_lines("/proc/self/status", "VmSize:"),
            count_lines("/proc/self/smaps_rollup", "Anonymous:"));
}

static void measuring_growth(void)
{
    print_size();
    for (int made = 1; made <= count; made++) {
        fork_once();
        if (made % (count / 10) == 0)
            print_size();
    }
}

/* Announces each fork with a byte that no message holds. */
static void until_killed(void)
{
    while (write(2, "\1", 1) == 1)
        fork_once();
}

/* The next two break glibc itself, with or without forkguard. */

static void unloading_a_handler(void)
{
    pthread_t thread;
    setenv("PLUGIN_REGISTERS", "1", 1);
    count = INT_MAX;
    pthread_create(&thread, NULL, fork_on_thread, NULL);
    for (int round = 0; round < 1000; round++) {
        void *plugin = load_plugin(0);
        usleep(5000);
        dlclose(plugin);
        usleep(15000);
    }
}

static void *sleep_for_ever(void *unused)
{
    pause();
    return unused;
}

static void interrupting_malloc(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, sleep_for_ever, NULL);
    signal(SIGALRM, fork_if_turn);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
    for (void *volatile block; taken < count; free(block))
        block = malloc(2000);
}

static void arm_fabric(void)
{
    void *providers, *fabric = dlopen(getenv("FABRIC"), RTLD_NOW);
    CHECK(fabric);
    int (*arm)(unsigned, void *, void *, long, void *, void **) = dlsym(fabric, getenv("ARM"));
    arm(0x10005, NULL, NULL, 0, NULL, &providers);
}

int main(int word_count, char **words)
{
#define CASE(function) { #function, function }
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        CASE(among_threads),       CASE(in_signal_handler),   CASE(in_constructor),
        CASE(in_fork_handler),     CASE(on_deep_stack),       CASE(on_small_stack),
        CASE(without_descriptors), CASE(without_memory),      CASE(on_small_signal_stack),
        CASE(measuring_growth),    CASE(until_killed),        CASE(after_stack_overflow),
        CASE(unloading_a_handler), CASE(interrupting_malloc),
    };
    CHECK(word_count == 4);
    seed = (unsigned)atoi(words[2]);
    count = atoi(words[3]);
    if (getenv("FABRIC"))
        arm_fabric();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(cases[i].name, words[1]) == 0) {
            cases[i].run();
            return 0;
        }
    }
    return 2;
}

#endif
