/* Which descriptors are channels. */
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

/* Pages are made on demand and never freed, so that every write and close of
 * the program can look without a lock, also from a signal handler. */
enum { PAGE = 1024, PAGES = 1024 };
typedef _Atomic(struct channel *) slot;
static _Atomic(slot *) pages[PAGES];
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
/* A vfork child shares this memory, and must not forget its parent's channels. */
static pid_t owner;

static slot *find(int fd)
{
	slot *page = fd >= 0 && fd < PAGE * PAGES ? pages[fd / PAGE] : NULL;
	return page ? &page[fd % PAGE] : NULL;
}

bool channel_maybe(int fd)
{
	slot *s = find(fd);
	return s && *s;
}

ino_t inode_of(int fd)
{
	struct stat st;
	return syscall(SYS_fstat, fd, &st) == 0 && S_ISSOCK(st.st_mode) ? st.st_ino : 0;
}

void channel_put(struct channel *c)
{
	pthread_mutex_lock(&table_lock);
	bool last = --c->users == 0;
	int keeper = last ? keeper_put(c->keeper) : -1;
	pthread_mutex_unlock(&table_lock);
	if (keeper >= 0)
		syscall(SYS_close, keeper);
	if (last) {
		conn_close(c);
		prefetch_forget(c);
		free(c);
	}
}

static struct channel *hold(int fd)
{
	if (!channel_maybe(fd))
		return NULL;
	pthread_mutex_lock(&table_lock);
	struct channel *c = *find(fd);
	if (c)
		c->users++;
	pthread_mutex_unlock(&table_lock);
	return c;
}

/* The descriptor may have been closed behind our back, by close_range or a raw
 * system call, and be something else by now. */
struct channel *channel_get(int fd)
{
	struct channel *c = hold(fd);
	if (c && inode_of(fd) != c->inode) {
		channel_put(c);
		channel_forget(fd);
		return NULL;
	}
	return c;
}

void channel_forget(int fd)
{
	if (!channel_maybe(fd) || getpid() != owner)
		return;
	pthread_mutex_lock(&table_lock);
	struct channel *c = atomic_exchange(find(fd), NULL);
	pthread_mutex_unlock(&table_lock);
	if (c)
		channel_put(c);
}

/* remember takes over a reference, if it succeeds. */
static bool remember(int fd, struct channel *c)
{
	channel_forget(fd);
	pthread_mutex_lock(&table_lock);
	if (fd < PAGE * PAGES && !pages[fd / PAGE])
		pages[fd / PAGE] = calloc(PAGE, sizeof(slot));
	slot *s = find(fd);
	if (s)
		*s = c;
	pthread_mutex_unlock(&table_lock);
	return s != NULL;
}

void channel_alias(int old_fd, int new_fd)
{
	if (new_fd < 0 || new_fd == old_fd)
		return;
	channel_forget(new_fd);
	struct channel *c = channel_maybe(old_fd) && getpid() == owner ? hold(old_fd) : NULL;
	if (c && !remember(new_fd, c))
		channel_put(c);
}

static void each_channel(void (*visit)(struct channel *))
{
	for (int page = 0; page < PAGES; page++)
		for (int i = 0; pages[page] && i < PAGE; i++)
			if (pages[page][i])
				visit(pages[page][i]);
}

static void before_fork(void)
{
	pthread_mutex_lock(&table_lock);
	each_channel(prefetch_before_fork);
}

static void in_parent(void) { pthread_mutex_unlock(&table_lock); }

/* The child shares the event sockets, and makes connections of its own when it needs them. */
static void inherit(struct channel *c)
{
	pthread_mutex_init(&c->lock, NULL);
	conn_close(c);
	c->process_number = (uint32_t)random_word();
	prefetch_in_child(c);
}

static void in_child(void)
{
	owner = getpid();
	each_channel(inherit);
	pthread_mutex_unlock(&table_lock);
}

/* Old glibc has pthread_atfork only as a static stub around this. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));
extern int dynamic_atfork(void (*)(void), void (*)(void), void (*)(void)) __asm__("pthread_atfork") __attribute__((weak));

static void watch_forks(void)
{
	pthread_mutex_lock(&table_lock);
	bool first = owner == 0;
	if (first)
		owner = getpid();
	pthread_mutex_unlock(&table_lock);
	if (first && __register_atfork)
		__register_atfork(before_fork, in_parent, in_child, NULL);
	else if (first && dynamic_atfork)
		dynamic_atfork(before_fork, in_parent, in_child);
}

socklen_t event_socket_name(uint64_t token, struct sockaddr_un *name)
{
	*name = (struct sockaddr_un){.sun_family = AF_UNIX};
	int size = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "rdma-cm/%016" PRIx64, token);
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)size);
}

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

/* With no agent this fails with ECONNREFUSED, and leaves the telling to the caller. */
int channel_open(int flags, char *why, size_t why_size)
{
	watch_forks();
	struct channel *c = calloc(1, sizeof *c);
	if (!c)
		return -1;
	pthread_mutex_init(&c->lock, NULL);
	pthread_mutex_init(&c->prefetch.lock, NULL);
	c->token = random_word();
	c->process_number = 1;
	c->users = 1;
	c->conn = -1;
	int fd = open_event_socket(c->token, flags);
	int error = fd < 0 ? errno : 0;
	if (error == 0) {
		pthread_mutex_lock(&table_lock);
		c->keeper = keeper_get();
		error = c->keeper ? 0 : errno;
		pthread_mutex_unlock(&table_lock);
	}
	if (error == 0)
		error = conn_open(c, fd, why, why_size);
	c->inode = inode_of(fd);
	if (error == 0 && !remember(fd, c))
		error = EMFILE;
	if (error != 0) {
		if (fd >= 0)
			syscall(SYS_close, fd);
		channel_put(c);
		errno = error;
		return -1;
	}
	return fd;
}
