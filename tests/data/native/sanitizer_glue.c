/* Linked into the shim by scripts/test-sanitized.
 *
 * AddressSanitizer's runtime comes in behind libc, as the shim's dependency, so that the jobs keep
 * their own malloc and fork. It then intercepts nothing, and the linker's --wrap sends the calls
 * that fill buffers through the checks below. */
#include <fcntl.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

/* The tests give each job an environment of their own making, so the options are built in. */
EXPORT const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0:detect_leaks=0:use_sigaltstack=0:handle_segv=0:"
           "handle_sigbus=0:halt_on_error=0:handle_sigfpe=0:log_path=" REPORTS "/address";
}

/* GCC's runtime applies this to AddressSanitizer's reports, and writes its own to standard error,
 * where a test may swallow them. Hence the hook below. */
EXPORT const char *__ubsan_default_options(void)
{
    return "log_path=" REPORTS "/address";
}

void __ubsan_get_current_report_data(const char **kind, const char **message, const char **file,
                                     unsigned *line, unsigned *column, char **address);

EXPORT void __ubsan_on_report(void)
{
    const char *kind, *message, *file;
    unsigned line, column;
    char *address;
    __ubsan_get_current_report_data(&kind, &message, &file, &line, &column, &address);
    const int fd = open(REPORTS "/undefined", O_WRONLY | O_CREAT | O_APPEND, 0666);
    dprintf(fd, "%s:%u: runtime error: %s\n", file, line, message);
    close(fd);
}

/* Libraries call this hook before the shim's constructors have started the runtime and put
 * guard zones round the static buffers. The shim catches up in its own constructor. */
void __asan_init(void);
void shims_gmon_start(void);

static _Bool has_guard_zones;

__attribute__((constructor(101))) static void note_guard_zones(void)
{
    has_guard_zones = 1;
}

EXPORT void __gmon_start__(void)
{
    __asan_init();
    if (has_guard_zones)
        shims_gmon_start();
}

/* The child of a vfork never returns from the wrappers of exec, whose guard zones would stay on its
 * parent's stack. */
void __asan_unpoison_memory_region(const void *start, size_t size);
void __real_fg_exec_begin(const void *exec, void *note);

void __wrap_fg_exec_begin(const void *exec, void *note)
{
    __real_fg_exec_begin(exec, note);
    __asan_unpoison_memory_region(__builtin_frame_address(0), 8192);
}

void __asan_loadN_noabort(const void *start, size_t size);
void __asan_storeN_noabort(void *start, size_t size);

void *__real_memmove(void *into, const void *from, size_t size);
void *__real_memset(void *into, int byte, size_t size);
long __real_syscall(long number, ...);

void *__wrap_memmove(void *into, const void *from, size_t size)
{
    __asan_loadN_noabort(from, size);
    __asan_storeN_noabort(into, size);
    return __real_memmove(into, from, size);
}

void *__wrap_memcpy(void *into, const void *from, size_t size)
{
    return __wrap_memmove(into, from, size);
}

void *__wrap_memset(void *into, int byte, size_t size)
{
    __asan_storeN_noabort(into, size);
    return __real_memset(into, byte, size);
}

long __wrap_syscall(long number, ...)
{
    long word[6];
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        word[i] = va_arg(arguments, long);
    va_end(arguments);

    const struct iovec *local = (const struct iovec *)word[1];
    if (number == SYS_pread64 || number == SYS_read || number == SYS_getdents64)
        __asan_storeN_noabort((void *)word[1], (size_t)word[2]);
    else if (number == SYS_readlinkat)
        __asan_storeN_noabort((void *)word[2], (size_t)word[3]);
    else if (number == SYS_process_vm_readv)
        __asan_storeN_noabort(local->iov_base, local->iov_len);
    else if (number == SYS_write)
        __asan_loadN_noabort((void *)word[1], (size_t)word[2]);
    return __real_syscall(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}
