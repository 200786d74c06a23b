/* The libc functions that librdmacm reaches its device through. For anything
 * else each one goes straight on to the next definition. */
#include "hook.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

/* AddressSanitizer's runtime refuses to start unless it is the first library, lest another take its
 * functions from it. Ours pass every call on. A program that defines this function itself must add the option. */
#ifndef __SANITIZE_ADDRESS__
HOOK(const char *, __asan_default_options, void)
{
	enum { LONGEST = 1024 };
	static char options[LONGEST] = "verify_asan_link_order=0:";
	/* libc's functions are the sanitizer's by now, and it is not yet ready for them. */
	volatile char *end = options + sizeof "verify_asan_link_order=0:" - 1;
	const char *others = NEXT(__asan_default_options) ? NEXT(__asan_default_options)() : "";
	while (*others && end < options + LONGEST - 1)
		*end++ = *others++;
	return options;
}
#endif

static bool is_device(const char *path) { return path && strcmp(path, "/dev/infiniband/rdma_cm") == 0; }

static int open_device(int flags)
{
	static atomic_flag told = ATOMIC_FLAG_INIT;
	struct reason why = {"no agent serves this pod; attach it to an rdma-cm-plugin network, and check that the node's agent runs"};
	struct guard g;
	guard_enter(&g);
	int fd = channel_open(flags, &g, &why);
	guard_leave(&g);
	if (fd >= 0 || (errno != ECONNREFUSED && errno != ENODEV))
		return fd;
	const char *fallback = getenv("RDMA_CM_FALLBACK");
	if (errno == ECONNREFUSED && fallback && strcmp(fallback, "kernel") == 0)
		return (int)syscall(SYS_openat, AT_FDCWD, "/dev/infiniband/rdma_cm", flags, 0);
	/* librdmacm opens the device several times for one call of the program's. */
	if (!atomic_flag_test_and_set(&told)) {
		char line[300];
		syscall(SYS_write, STDERR_FILENO, line, snprintf(line, sizeof line, "rdma-cm-plugin: %s\n", why.text));
	}
	errno = ENODEV;
	return -1;
}

#define OPEN_BODY(name, dir, ...)                                                       \
	{                                                                               \
		if (is_device(path))                                                    \
			return open_device(flags);                                      \
		mode_t mode = 0;                                                        \
		if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) {              \
			va_list rest;                                                   \
			va_start(rest, flags);                                          \
			mode = va_arg(rest, mode_t);                                    \
			va_end(rest);                                                   \
		}                                                                       \
		return NEXT(name) ? NEXT(name)(__VA_ARGS__, mode)                       \
				  : (int)syscall(SYS_openat, dir, path, flags, mode);   \
	}
HOOK(int, open, const char *path, int flags, ...) OPEN_BODY(open, AT_FDCWD, path, flags)
HOOK(int, open64, const char *path, int flags, ...) OPEN_BODY(open64, AT_FDCWD, path, flags)
HOOK(int, openat, int dir, const char *path, int flags, ...) OPEN_BODY(openat, dir, dir, path, flags)
HOOK(int, openat64, int dir, const char *path, int flags, ...) OPEN_BODY(openat64, dir, dir, path, flags)

/* What _FORTIFY_SOURCE makes of open. */
#define FORTIFIED_BODY(name) \
	{ return NEXT(name) && !is_device(path) ? NEXT(name)(path, flags) : hook_open(path, flags, 0); }
HOOK(int, __open_2, const char *path, int flags) FORTIFIED_BODY(__open_2)
HOOK(int, __open64_2, const char *path, int flags) FORTIFIED_BODY(__open64_2)

/* librdmacm insists on a character device. */
static int report_as_device(int rc, int fd, struct stat *st)
{
	if (rc != 0 || !channel_maybe(fd))
		return rc;
	struct guard g;
	guard_enter(&g);
	struct channel *c = channel_get(fd, &g);
	if (c) {
		st->st_mode = S_IFCHR | 0666;
		channel_put(c, &g);
	}
	guard_leave(&g);
	return rc;
}

#define STAT_BODY(name, ...) \
	{ return report_as_device(NEXT(name) ? NEXT(name)(__VA_ARGS__) : (int)syscall(SYS_fstat, fd, st), fd, st); }
HOOK(int, fstat, int fd, struct stat *st) STAT_BODY(fstat, fd, st)
HOOK(int, fstat64, int fd, struct stat *st) STAT_BODY(fstat64, fd, st)
HOOK(int, __fxstat, int version, int fd, struct stat *st) STAT_BODY(__fxstat, version, fd, st)
HOOK(int, __fxstat64, int version, int fd, struct stat *st) STAT_BODY(__fxstat64, version, fd, st)

HOOK(ssize_t, write, int fd, const void *buf, size_t size)
{
	ssize_t result;
	if (channel_maybe(fd) && channel_write(fd, buf, size, &result))
		return result;
	return NEXT(write) ? NEXT(write)(fd, buf, size) : syscall(SYS_write, fd, buf, size);
}

/* Before Linux 6.9, nobody can take descriptors from a process whose main thread has ended. */
static void before_thread_exit(void)
{
	enum { OF_THREAD = O_EXCL };
	if (table_highest() < 0 || syscall(SYS_gettid) != getpid())
		return;
	struct guard g;
	guard_enter(&g);
	long thread = syscall(SYS_pidfd_open, getpid(), OF_THREAD);
	if (thread >= 0)
		syscall(SYS_close, thread);
	else
		table_leave_reach(&g);
	guard_leave(&g);
}

HOOK(void, pthread_exit, void *result)
{
	before_thread_exit();
	if (NEXT(pthread_exit))
		NEXT(pthread_exit)(result);
	syscall(SYS_exit, 0);
}

HOOK(void, thrd_exit, int result) { hook_pthread_exit((void *)(intptr_t)result); }
