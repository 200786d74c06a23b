/* Descriptors and their names. These make the system calls themselves, since the
 * library stands in for libc's functions. */
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

uint64_t random_word(void)
{
	uint64_t word = 0;
	if (syscall(SYS_getrandom, &word, sizeof word, 0) != sizeof word) {
		struct timespec now;
		clock_gettime(CLOCK_MONOTONIC, &now);
		word = (uint64_t)getpid() << 40 ^ (uint64_t)now.tv_sec << 30 ^ (uint64_t)now.tv_nsec;
	}
	return word;
}

socklen_t event_socket_name(uint64_t token, struct sockaddr_un *name)
{
	*name = (struct sockaddr_un){.sun_family = AF_UNIX};
	int size = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "rdma-cm/%016" PRIx64, token);
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)size);
}

/* It returns a descriptor, or -1 and errno. flags are open's. */
int open_event_socket(uint64_t token, int flags)
{
	struct sockaddr_un name;
	socklen_t size = event_socket_name(token, &name);
	int fd = socket(AF_UNIX, SOCK_DGRAM | (flags & O_CLOEXEC ? SOCK_CLOEXEC : 0) | (flags & O_NONBLOCK ? SOCK_NONBLOCK : 0), 0);
	if (fd >= 0 && bind(fd, (struct sockaddr *)&name, size) < 0) {
		int error = errno;
		syscall(SYS_close, fd);
		errno = error;
		return -1;
	}
	return fd;
}

ino_t inode_of(int fd)
{
	struct stat st;
	return fd >= 0 && syscall(SYS_fstat, fd, &st) == 0 ? st.st_ino : 0;
}

/* The kernel's device takes one descriptor, so ours must not fail for the soft limit where that would not. */
static int make_beyond_limit(int (*make)(uint64_t), uint64_t token)
{
	enum { SPARE = 16 };
	struct rlimit before;
	if (getrlimit(RLIMIT_NOFILE, &before) < 0)
		return -1;
	struct rlimit raised = before;
	raised.rlim_cur = before.rlim_max - before.rlim_cur > SPARE ? before.rlim_cur + SPARE : before.rlim_max;
	setrlimit(RLIMIT_NOFILE, &raised);
	int fd = make(token);
	int error = errno;
	setrlimit(RLIMIT_NOFILE, &before);
	errno = error;
	return fd;
}

/* make returns a descriptor that exec closes, or -1 and errno. */
bool descriptor_open(struct descriptor *d, int (*make)(uint64_t), uint64_t token)
{
	int fd = make(token);
	if (fd < 0 && errno == EMFILE)
		fd = make_beyond_limit(make, token);
	if (fd < 0)
		return false;
	d->inode = inode_of(fd);
	d->fd = fd;
	table_note_own(fd);
	return true;
}

/* The program may have closed it with a system call of its own, and reused the number. */
bool descriptor_is_ours(const struct descriptor *d) { return d->fd >= 0 && inode_of(d->fd) == d->inode; }

static int duplicate(uint64_t fd) { return (int)syscall(SYS_fcntl, (int)fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1); }

/* It gives the number up. If there is no other, the descriptor is lost. */
void descriptor_move(struct descriptor *d)
{
	int old = d->fd;
	if (!descriptor_open(d, duplicate, (uint64_t)old))
		d->fd = -1;
	syscall(SYS_close, old);
}

void descriptor_close(struct descriptor *d)
{
	bool is_ours = descriptor_is_ours(d);
	int fd = atomic_exchange(&d->fd, -1);
	if (is_ours)
		syscall(SYS_close, fd);
}
