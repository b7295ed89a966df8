/* Raw system calls. seccomp.h says which ones the shim may make.
 *
 * Any part of the shim may run inside a signal handler, a fork handler or malloc's own start-up.
 * So none of it allocates, takes a libc lock or is a cancellation point. Raw calls also keep our
 * I/O away from the job's other preloaded libraries. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FG_EXPORT __attribute__((visibility("default")))
/* Initial-exec, because the other TLS models may call malloc at a thread's first access. */
#define FG_THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))
/* After a fork the kernel copies each page that the parent writes, which is most of our overhead.
 * This puts the variables that every fork writes, or every child reads, on one page, in order. */
#define FG_WRITTEN_AT_FORK(order) __attribute__((section(".bss.fork" #order)))
/* A child takes a page fault for each part of our code that it runs, so this keeps it together. */
#define FG_RUN_BY_CHILD __attribute__((section(".text.hot")))
#define FG_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define FG_SIGNAL_BIT(number) (UINT64_C(1) << ((number) - 1))
#define FG_CALL_SITE ((uintptr_t)__builtin_return_address(0))
#define FG_PATH_SIZE 4096
#define FG_NAME_SIZE 128
#define FG_WATCHDOG_NAME "forkguard" /* of its thread */

/* An integer or pointer argument that a wrapper passes on without reading it. */
typedef uintptr_t fg_word;

static inline uintptr_t fg_thread_pointer(void)
{
    uintptr_t pointer;
#if defined(__x86_64__)
    __asm__("mov %%fs:0, %0" : "=r"(pointer));
#else
    __asm__("mrs %0, tpidr_el0" : "=r"(pointer));
#endif
    return pointer;
}

pid_t fg_pid(void);
pid_t fg_tid(void);
int64_t fg_now_microseconds(void);
/* Monotonic, and never 0. */
int64_t fg_uptime_ms(void);

/* Zeroed private memory, or NULL. Use it for large tables: a static one would count against
 * `ulimit -v` and strict overcommit in every process, whether it is used or not. */
void *fg_map(size_t size);

int fg_open(const char *path, int flags);
void fg_create_empty_file(const char *path); /* works even if no descriptor is free */
void fg_close(int fd);
void fg_close_range(int first, int last);
/* close_range(2) itself. False if the kernel lacks it, or a seccomp filter may forbid it. */
bool fg_try_close_range(unsigned first, unsigned last, unsigned flags);
bool fg_fstat(int fd, struct stat *status);
bool fg_stat(const char *path, struct stat *status);
bool fg_exists(const char *path);
ssize_t fg_read_at(int fd, void *buffer, size_t size, uint64_t offset);

/* These NUL-terminate the buffer, and leave it empty when they fail. */
bool fg_read_file(const char *path, char *buffer, size_t size);
bool fg_read_link(const char *path, char *buffer, size_t size);

/* Returns how much was written. Signals must be blocked. If the write raises SIGPIPE or SIGXFSZ,
 * the signal is discarded, since it would kill the job. */
size_t fg_write(int fd, const char *data, size_t size);

/* Calls visit for each name in a directory that holds a number, until it returns false. */
bool fg_each_numbered_entry(const char *directory, bool (*visit)(int number, void *context),
                            void *context);

/* Returns the wait status of a child that was cloned with no exit signal, or 0 if the clone failed.
 * The job's own wait calls do not see such a child. */
int fg_wait_for_clone(pid_t child);

/* getenv that cannot crash in a child with missing pages. A variable on such a page is unset. */
char *fg_getenv(const char *name);
/* Whether the variable is 1, true, yes or on, in any case, as for libfabric's variables. */
bool fg_env_is_true(const char *name);
bool fg_env_equals(const char *name, const char *value);
