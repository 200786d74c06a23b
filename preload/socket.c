/* Descriptors and their names. These make the system calls themselves, since the
 * library stands in for libc's functions. */
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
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

struct descriptor describe(int fd) { return (struct descriptor){fd, inode_of(fd)}; }

/* The program may have closed it behind our back, and reused the number. */
void close_if_ours(struct descriptor *d)
{
	if (d->fd >= 0 && inode_of(d->fd) == d->inode)
		syscall(SYS_close, d->fd);
	d->fd = -1;
}
