/* The kernel, reached by raw system calls.
 *
 * Everything in the shim may run inside a signal handler, a fork handler or malloc's own
 * start-up, so none of it allocates, takes a libc lock or is a cancellation point. Raw calls
 * also keep our I/O away from the job's other preloaded libraries. See seccomp.h for which calls.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

#define FG_EXPORT __attribute__((visibility("default")))
/* After a fork, each page that the parent writes is copied, and that is most of what we cost. So
 * what every fork writes lies together, in this order. */
#define FG_WRITTEN_AT_FORK(order) __attribute__((section(".bss.fork" #order)))
/* Likewise, a child has to map again each stretch of code that it runs. */
#define FG_RUN_BY_CHILD __attribute__((section(".text.hot")))
#define FG_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define FG_PATH_SIZE 4096
#define FG_NAME_SIZE 128

pid_t fg_pid(void);
pid_t fg_tid(void);
int64_t fg_now_microseconds(void);
/* Never set back, and never 0. */
int64_t fg_uptime_ms(void);

/* Zeroed private memory, or NULL. A large static table would count against `ulimit -v` and strict
 * overcommit in every process, used or not. */
void *fg_map(size_t size);

int fg_open(const char *path, int flags);
void fg_create_empty_file(const char *path); /* also with no free descriptor */
void fg_close(int fd);
void fg_close_range(int first, int last);
/* close_range(2) itself. False if the kernel lacks it, or a seccomp filter may forbid it. */
bool fg_try_close_range(unsigned first, unsigned last, unsigned flags);
bool fg_fstat(int fd, struct stat *status);
bool fg_stat(const char *path, struct stat *status);
ssize_t fg_read_at(int fd, void *buffer, size_t size, uint64_t offset);

/* These two end the buffer with a NUL, and leave it empty when they fail. */
bool fg_read_file(const char *path, char *buffer, size_t size);
bool fg_read_link(const char *path, char *buffer, size_t size);
bool fg_descriptor_path(int fd, char *buffer, size_t size);

/* Returns how much was written. Signals must be blocked; a SIGPIPE or SIGXFSZ that the write
 * raises is taken back, since it would kill a job that did nothing wrong. */
size_t fg_write(int fd, const char *data, size_t size);

/* Calls visit for each name in a directory that holds a number, until it returns false. */
bool fg_each_numbered_entry(const char *directory, bool (*visit)(int number, void *context),
                            void *context);

/* Copies memory that may be unmapped, or that another thread may free meanwhile. It is another
 * process's while this thread has that one open: see loader/target_process.h. */
bool fg_peek(void *into, uintptr_t address, size_t size);
bool fg_peek_string(char *into, uintptr_t address, size_t size);
/* Closes the descriptor that those share while the lock is held. */
void fg_peek_finish(void);

/* In a child that lacks some of its parent's pages, no memory of the job's is stable. */
void fg_distrust_memory(void);
bool fg_is_memory_trusted(void);

/* getenv, for which a variable on a missing page is unset. */
char *fg_getenv(const char *name);

/* As fg_peek, but a plain copy when the caller knows that the memory is stable. */
bool fg_load(void *into, uintptr_t address, size_t size, bool stable);
