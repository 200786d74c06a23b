/* The libc functions that close descriptors, or give them new numbers. They follow the program's channels. The
 * library's own descriptors are unknown to the program, so to these functions their numbers are free. */
#include "hook.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/resource.h>

static bool is_of_concern(int fd) { return channel_maybe(fd) || table_maybe_own(fd); }

/* The search for the next definition needs the name that HOOK makes. */
HOOK(int, close, int fd);

static int close_plainly(int fd) { return NEXT(close) ? NEXT(close)(fd) : (int)syscall(SYS_close, fd); }

/* The event socket goes first: the agent looks for it when it hears of the close. */
int hook_close(int fd)
{
	if (!is_of_concern(fd))
		return close_plainly(fd);
	struct guard g;
	guard_enter(&g);
	struct channel *c = channel_get(fd, &g);
	bool is_own = !c && table_is_own(fd);
	int rc = -1;
	if (c) {
		channel_forget(fd, &g);
		rc = close_plainly(fd);
		channel_put(c, &g);
	} else if (is_own) {
		errno = EBADF;
	}
	guard_leave(&g);
	return c || is_own ? rc : close_plainly(fd);
}

/* It closes a range as far as the library has descriptors in it, and returns the first number that is left. */
static unsigned close_one_by_one(unsigned first, unsigned last)
{
	int error = errno, cancellation, highest = table_highest();
	if (highest < 0)
		return first;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	unsigned fd = first;
	for (; fd <= last && fd <= (unsigned)highest; fd++)
		hook_close((int)fd);
	pthread_setcancelstate(cancellation, NULL);
	errno = error;
	return fd;
}

HOOK(int, close_range, unsigned first, unsigned last, int flags)
{
	/* With a flag it closes nothing yet, or only for this thread. */
	if (flags == 0 && first <= last) {
		first = close_one_by_one(first, last);
		if (first > last)
			return 0;
	}
	return NEXT(close_range) ? NEXT(close_range)(first, last, flags) : (int)syscall(SYS_close_range, first, last, flags);
}

HOOK(void, closefrom, int lowest)
{
	unsigned first = close_one_by_one(lowest > 0 ? (unsigned)lowest : 0, INT_MAX);
	if (NEXT(closefrom)) {
		NEXT(closefrom)((int)first);
		return;
	}
	struct rlimit limit;
	if (syscall(SYS_close_range, first, UINT_MAX, 0) == 0 || getrlimit(RLIMIT_NOFILE, &limit) < 0)
		return;
	for (rlim_t fd = first; fd < limit.rlim_cur; fd++)
		syscall(SYS_close, fd);
}

/* It follows a call that has given a descriptor a second number, or has failed with -1. */
static int aliased(int old_fd, long new_fd)
{
	if (channel_maybe(old_fd) || channel_maybe((int)new_fd)) {
		struct guard g;
		guard_enter(&g);
		channel_alias(old_fd, (int)new_fd, &g);
		guard_leave(&g);
	}
	return (int)new_fd;
}

static void vacate(int fd)
{
	if (table_maybe_own(fd)) {
		struct guard g;
		guard_enter(&g);
		table_vacate(fd, &g);
		guard_leave(&g);
	}
}

HOOK(int, dup, int fd) { return aliased(fd, NEXT(dup) ? NEXT(dup)(fd) : syscall(SYS_dup, fd)); }

HOOK(int, dup3, int fd, int to, int flags)
{
	vacate(to);
	return aliased(fd, NEXT(dup3) ? NEXT(dup3)(fd, to, flags) : syscall(SYS_dup3, fd, to, flags));
}

HOOK(int, dup2, int fd, int to)
{
	vacate(to);
	if (NEXT(dup2))
		return aliased(fd, NEXT(dup2)(fd, to));
	if (fd == to)
		return syscall(SYS_fcntl, fd, F_GETFD) < 0 ? -1 : fd;
	return hook_dup3(fd, to, 0);
}

/* Like libc's, it takes a word for the argument, whether or not the command has one. */
#define FCNTL_BODY(name)                                                                                            \
	{                                                                                                           \
		va_list rest;                                                                                       \
		va_start(rest, command);                                                                            \
		void *argument = va_arg(rest, void *);                                                              \
		va_end(rest);                                                                                       \
		long rc = NEXT(name) ? NEXT(name)(fd, command, argument) : syscall(SYS_fcntl, fd, command, argument); \
		return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? aliased(fd, rc) : (int)rc;                \
	}
HOOK(int, fcntl, int fd, int command, ...) FCNTL_BODY(fcntl)
HOOK(int, fcntl64, int fd, int command, ...) FCNTL_BODY(fcntl64)
