/* This process's threads, and the places that started them. A forked child inherits the table, so
 * its copy lists the threads that the fork left behind. */
#pragma once

#include "stacks/python/stack.h"

#define FG_MAX_THREADS 4096
#define FG_MAX_STARTS 256

/* A runtime, and a line at which it started threads. It never changes once it is in the table. */
struct fg_start {
    char runtime[64]; /* its name in the catalogue, or else the library's or the package's */
    char target[64];  /* the function that a Python thread of the job's own runs, if known */
    bool is_python;
    bool is_main;      /* the process's first thread */
    bool is_in_import; /* The line imports a module, which started the threads. */
    bool is_unseen;    /* The threads were found later, so there is no line. */
    int64_t time_us;
    size_t caller_count;
    uintptr_t callers[8]; /* the native stack, from which a report finds a C program's line */
    struct fg_frame where;
};

enum fg_thread_state {
    FG_THREAD_ENDED, /* or never used */
    FG_THREAD_CLAIMED,
    FG_THREAD_LIVE
};

struct fg_thread {
    uint8_t state;
    bool is_exempt;   /* The latest fork did not lose it: it made that fork, or it was ending. */
    uint8_t attempts; /* at finding its library or its target */
    uint16_t start;
    pid_t process;
    pid_t id; /* 0 until it runs */
    uintptr_t pthread;
    void *(*routine)(void *argument);
    void *argument;
};

struct fg_thread_table {
    unsigned generation; /* changes whenever a thread starts or ends */
    size_t thread_count, start_count;
    /* For a runtime that a child cannot use even if it has no thread: its start, or 0. */
    uint16_t threadless_start;
    struct fg_thread threads[FG_MAX_THREADS];
    struct fg_start starts[FG_MAX_STARTS]; /* The first is for threads of an unknown library. */
};

/* NULL until fg_thread_table_create has succeeded. */
extern struct fg_thread_table *fg_threads;

/* Idempotent. Hold the lock. */
bool fg_thread_table_create(void);

/* An entry in the state FG_THREAD_CLAIMED, or NULL if the table is full. These need no lock. */
struct fg_thread *fg_thread_claim(uint16_t start);
void fg_thread_set_state(struct fg_thread *thread, enum fg_thread_state state);

/* Whether the thread is in the table of process "pid" only because an ancestor had it. */
bool fg_thread_is_lost(const struct fg_thread *thread, pid_t pid);

/* The index of an equal start, which is added if there is none. Hold the lock. */
uint16_t fg_start_intern(const struct fg_start *start);

/* The calling thread's id, without a system call after the first. */
pid_t fg_own_thread_id(void);
void fg_own_thread_id_forget(void);
