/* Which descriptors are channels. */
#include "channel.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Pages are made on demand and never freed, so that every write and close of
 * the program can look without a lock, also from a signal handler. */
enum { PAGE = 1024, PAGES = 1024 };
typedef _Atomic(struct channel *) entry;
static _Atomic(entry *) pages[PAGES];
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
/* A vfork child shares this memory, and must not forget its parent's channels. */
static pid_t owner;

static entry *find(int fd)
{
	entry *page = fd >= 0 && fd < PAGE * PAGES ? pages[fd / PAGE] : NULL;
	return page ? &page[fd % PAGE] : NULL;
}

bool channel_maybe(int fd)
{
	entry *s = find(fd);
	return s && *s;
}

static void channel_free(struct channel *c)
{
	int cancellation = defer_cancellation();
	if (c->queue) {
		queue_close_channel(c);
		pthread_mutex_lock(&table_lock);
		bool unused = queue_put(c->queue);
		pthread_mutex_unlock(&table_lock);
		if (unused)
			queue_free(c->queue);
	}
	grant_forget_all(c);
	free(c);
	allow_cancellation(cancellation);
}

/* It keeps errno. */
void channel_put(struct channel *c)
{
	int before = errno;
	pthread_mutex_lock(&table_lock);
	c->users--;
	bool unused = c->users == 0;
	pthread_mutex_unlock(&table_lock);
	if (unused)
		channel_free(c);
	errno = before;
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
		pages[fd / PAGE] = calloc(PAGE, sizeof(entry));
	entry *s = find(fd);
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

static void before_fork(void) { pthread_mutex_lock(&table_lock); }
static void in_parent(void) { pthread_mutex_unlock(&table_lock); }

/* Another thread may have been halfway through a tree of grants, so those are let go, not freed. */
static void in_child(void)
{
	owner = getpid();
	for (int page = 0; page < PAGES; page++)
		for (int i = 0; pages[page] && i < PAGE; i++)
			if (pages[page][i])
				pages[page][i]->grants = NULL;
	queues_in_child();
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

static int attach(struct channel *c, int fd, struct reason *why)
{
	pthread_mutex_lock(&table_lock);
	c->queue = queue_get(fd);
	int error = c->queue ? 0 : errno;
	pthread_mutex_unlock(&table_lock);
	if (error == 0)
		error = queue_open_channel(c, fd, why);
	return error == ETIMEDOUT ? ECONNREFUSED : error;
}

/* It sets stale if the agent has turned out not to know the queue any more. */
static int try_open(int flags, struct reason *why, bool *stale)
{
	struct channel *c = calloc(1, sizeof *c);
	if (!c)
		return -1;
	c->token = random_word();
	c->users = 1;
	int fd = open_event_socket(c->token, flags);
	int error = fd < 0 ? errno : attach(c, fd, why);
	c->inode = inode_of(fd);
	if (error == 0 && !remember(fd, c))
		error = EMFILE;
	if (error == 0)
		return fd;
	*stale = c->queue && c->queue->refused;
	if (fd >= 0)
		syscall(SYS_close, fd);
	channel_put(c);
	errno = error;
	return -1;
}

/* It returns a descriptor, or -1 and errno. With no agent that is ECONNREFUSED, and the telling is left to the caller. */
int channel_open(int flags, struct reason *why)
{
	int cancellation = defer_cancellation();
	bool stale = false;
	watch_forks();
	int fd = try_open(flags, why, &stale);
	if (stale)
		fd = try_open(flags, why, &stale);
	allow_cancellation(cancellation);
	return fd;
}
