/* The libc functions that librdmacm reaches its device through. For anything
 * else each one goes straight on to the next definition. */
#include "channel.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* Before glibc 2.34 dlsym is in libdl, which a program need not have loaded.
 * Each hook then makes the system call itself. */
#pragma weak dlsym

static void *next(void *_Atomic *cache, const char *name)
{
	if (!*cache && dlsym)
		*cache = dlsym(RTLD_NEXT, name);
	return *cache;
}

/* HOOK defines a function under libc's name, whatever the headers call it. */
#define HOOK(type, name, ...)                                                                 \
	static void *_Atomic next_##name;                                                     \
	__attribute__((visibility("default"))) type hook_##name(__VA_ARGS__) __asm__(#name); \
	type hook_##name(__VA_ARGS__)
#define NEXT(name) ((__typeof__(&hook_##name))next(&next_##name, #name))

static bool is_device(const char *path) { return path && strcmp(path, "/dev/infiniband/rdma_cm") == 0; }

static int open_device(int flags)
{
	static atomic_flag told = ATOMIC_FLAG_INIT;
	struct reason why = {"no agent serves this pod; attach it to an rdma-cm-plugin network, and check that the node's agent runs"};
	int fd = channel_open(flags, &why);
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

/* When the first path fails, librdmacm tries the kernel's device by number. */
static bool is_device_number(const char *path);

#define OPEN_BODY(name, dir, ...)                                                       \
	{                                                                               \
		if (is_device(path) || is_device_number(path))                          \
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
	{ return NEXT(name) && !is_device(path) && !is_device_number(path) ? NEXT(name)(path, flags) : hook_open(path, flags, 0); }
HOOK(int, __open_2, const char *path, int flags) FORTIFIED_BODY(__open_2)
HOOK(int, __open64_2, const char *path, int flags) FORTIFIED_BODY(__open64_2)

/* The kernel's device number as "major:minor", or empty if rdma_ucm is not loaded. */
static void read_device_number(char number[32])
{
	int saved = errno;
	long fd = syscall(SYS_openat, AT_FDCWD, "/sys/class/misc/rdma_cm/dev", O_RDONLY | O_CLOEXEC, 0);
	memset(number, 0, 32);
	if (fd >= 0) {
		long n = syscall(SYS_read, fd, number, 31);
		if (n > 0)
			number[n - 1] = 0;
		syscall(SYS_close, fd);
	}
	errno = saved;
}

static bool is_device_number(const char *path)
{
	static const char prefix[] = "/dev/char/";
	char number[32];
	if (!path || strncmp(path, prefix, sizeof prefix - 1) != 0)
		return false;
	read_device_number(number);
	return number[0] && strcmp(path + sizeof prefix - 1, number) == 0;
}

/* librdmacm insists on a character device, with the kernel's number if there is one. */
static int report_as_device(int rc, int fd, struct stat *st)
{
	struct channel *c = rc == 0 ? channel_get(fd) : NULL;
	if (c) {
		char number[32];
		unsigned part[2] = {0, 0}, i = 0;
		read_device_number(number);
		for (const char *p = number; *p; p++) {
			if (*p == ':')
				i = 1;
			else
				part[i] = part[i] * 10 + (unsigned)(*p - '0');
		}
		st->st_mode = S_IFCHR | 0666;
		st->st_rdev = makedev(part[0], part[1]);
		channel_put(c);
	}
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

/* The event socket goes first: the agent looks for it when it hears of the close. */
HOOK(int, close, int fd)
{
	struct channel *c = channel_get(fd);
	/* libc's close is a cancellation point, where the reference would be lost. */
	int cancellation = c ? defer_cancellation() : 0;
	channel_forget(fd);
	int rc = NEXT(close) ? NEXT(close)(fd) : (int)syscall(SYS_close, fd);
	if (c) {
		channel_put(c);
		allow_cancellation(cancellation);
	}
	return rc;
}

static int aliased(int old_fd, long new_fd)
{
	channel_alias(old_fd, (int)new_fd);
	return (int)new_fd;
}

HOOK(int, dup, int fd) { return aliased(fd, NEXT(dup) ? NEXT(dup)(fd) : syscall(SYS_dup, fd)); }

HOOK(int, dup3, int fd, int to, int flags)
{
	return aliased(fd, NEXT(dup3) ? NEXT(dup3)(fd, to, flags) : syscall(SYS_dup3, fd, to, flags));
}

HOOK(int, dup2, int fd, int to)
{
	if (NEXT(dup2))
		return aliased(fd, NEXT(dup2)(fd, to));
	if (fd == to)
		return syscall(SYS_fcntl, fd, F_GETFD) < 0 ? -1 : fd;
	return hook_dup3(fd, to, 0);
}
