/* Which descriptors are channels, and which the library's own. */
#include "channel.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Pages are made on demand and never freed, so that every write and close of
 * the program can look without a lock, also from a signal handler. */
enum { PAGE = 256, PAGES = 4096 };
struct entry {
	_Atomic(struct channel *) channel;
	/* The number has once been a queue's. Only the queues can say whether it still is. */
	_Atomic bool was_own;
};
static _Atomic(struct entry *) pages[PAGES];
static _Atomic int highest = -1;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
/* A vfork child shares this memory, and must not forget its parent's channels. */
static pid_t owner;

static struct entry *find(int fd)
{
	struct entry *page = fd >= 0 && fd < PAGE * PAGES ? pages[fd / PAGE] : NULL;
	return page ? &page[fd % PAGE] : NULL;
}

/* It needs no lock. It returns NULL for a number that is too high, and without memory. */
static struct entry *find_or_add(int fd)
{
	if (fd < PAGE * PAGES && !pages[fd / PAGE]) {
		struct entry *none = NULL, *page = pool_take(PAGE * sizeof *page);
		if (!atomic_compare_exchange_strong(&pages[fd / PAGE], &none, page))
			pool_give(page, PAGE * sizeof *page);
	}
	for (int seen = highest; seen < fd && !atomic_compare_exchange_weak(&highest, &seen, fd);)
		continue;
	return find(fd);
}

int table_highest(void) { return highest; }

bool channel_maybe(int fd)
{
	struct entry *e = find(fd);
	return e && e->channel;
}

void table_note_own(int fd)
{
	struct entry *e = find_or_add(fd);
	if (e)
		e->was_own = true;
}

bool table_maybe_own(int fd)
{
	struct entry *e = find(fd);
	return e && e->was_own;
}

bool table_is_own(int fd)
{
	if (!table_maybe_own(fd) || getpid() != owner)
		return false;
	struct queue *holder;
	pthread_mutex_lock(&table_lock);
	bool is_own = queue_holding(fd, &holder) != NULL;
	pthread_mutex_unlock(&table_lock);
	return is_own;
}

static void release_queue(struct queue *q)
{
	pthread_mutex_lock(&table_lock);
	bool unused = queue_put(q);
	pthread_mutex_unlock(&table_lock);
	if (unused)
		queue_free(q);
}

/* It moves a descriptor of the library's out of the way of the program's dup2. */
void table_vacate(int fd, const struct guard *g)
{
	if (!table_maybe_own(fd) || getpid() != owner)
		return;
	struct queue *q = NULL;
	pthread_mutex_lock(&table_lock);
	struct descriptor *d = queue_holding(fd, &q);
	/* A thread may be waiting on the connection. The others are used only for a moment. */
	bool needs_lock = d && d == &q->conn && q->ready;
	if (needs_lock)
		q->users++;
	else if (d)
		descriptor_move(d);
	pthread_mutex_unlock(&table_lock);
	if (!needs_lock)
		return;
	queue_lock(q, g);
	if (d->fd == fd)
		descriptor_move(d);
	queue_unlock(q);
	release_queue(q);
}

static void channel_free(struct channel *c, const struct guard *g)
{
	if (c->queue) {
		queue_close_channel(c, g);
		release_queue(c->queue);
	}
	grant_forget_all(c);
	pool_give(c, sizeof *c);
}

/* It keeps errno. */
void channel_put(struct channel *c, const struct guard *g)
{
	int before = errno;
	pthread_mutex_lock(&table_lock);
	c->users--;
	bool unused = c->users == 0;
	pthread_mutex_unlock(&table_lock);
	if (unused)
		channel_free(c, g);
	errno = before;
}

static struct channel *hold(int fd)
{
	if (!channel_maybe(fd))
		return NULL;
	pthread_mutex_lock(&table_lock);
	struct channel *c = find(fd)->channel;
	if (c)
		c->users++;
	pthread_mutex_unlock(&table_lock);
	return c;
}

/* The descriptor may have been closed behind our back, by a raw system call,
 * and be something else by now. */
struct channel *channel_get(int fd, const struct guard *g)
{
	struct channel *c = hold(fd);
	if (c && inode_of(fd) != c->inode) {
		channel_put(c, g);
		channel_forget(fd, g);
		return NULL;
	}
	return c;
}

void channel_forget(int fd, const struct guard *g)
{
	if (!channel_maybe(fd) || getpid() != owner)
		return;
	pthread_mutex_lock(&table_lock);
	struct channel *c = atomic_exchange(&find(fd)->channel, NULL);
	pthread_mutex_unlock(&table_lock);
	if (c)
		channel_put(c, g);
}

/* remember takes over a reference, if it succeeds. */
static bool remember(int fd, struct channel *c, const struct guard *g)
{
	channel_forget(fd, g);
	struct entry *e = find_or_add(fd);
	if (e)
		e->channel = c;
	return e != NULL;
}

void channel_alias(int old_fd, int new_fd, const struct guard *g)
{
	if (new_fd < 0 || new_fd == old_fd)
		return;
	channel_forget(new_fd, g);
	struct channel *c = channel_maybe(old_fd) && getpid() == owner ? hold(old_fd) : NULL;
	if (c && !remember(new_fd, c, g))
		channel_put(c, g);
}

/* It follows a change after which no agent can take this process's descriptors. */
void table_leave_reach(const struct guard *g)
{
	for (int fd = 0; fd <= highest; fd++) {
		struct channel *c = channel_get(fd, g);
		if (!c)
			continue;
		/* An inherited channel can be taken from the parent. */
		if (!c->queue->inherited)
			queue_leave_reach(c, fd, g);
		channel_put(c, g);
	}
}

/* That of the thread which forks. The table's lock guards it. */
static struct guard fork_guard;

static void before_fork(void)
{
	struct guard g;
	guard_enter(&g);
	pthread_mutex_lock(&table_lock);
	pool_lock();
	fork_guard = g;
}

static void after_fork(void)
{
	struct guard g = fork_guard;
	pool_unlock();
	pthread_mutex_unlock(&table_lock);
	guard_leave(&g);
}

/* Another thread may have been halfway through a table of grants, so those are let go, not freed. */
static void in_child(void)
{
	owner = getpid();
	for (int fd = 0; fd <= highest; fd++)
		if (channel_maybe(fd))
			find(fd)->channel->grants = (struct grants){0};
	queues_in_child();
	after_fork();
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
		__register_atfork(before_fork, after_fork, in_child, NULL);
	else if (first && dynamic_atfork)
		dynamic_atfork(before_fork, after_fork, in_child);
}

static int attach(struct channel *c, int fd, const struct guard *g, struct reason *why)
{
	pthread_mutex_lock(&table_lock);
	c->queue = queue_get(fd);
	int error = c->queue ? 0 : errno;
	pthread_mutex_unlock(&table_lock);
	if (error == 0 && !c->queue->ready) {
		error = queue_start(c->queue, g, why);
		pthread_mutex_lock(&table_lock);
		c->queue->ready = error == 0;
		pthread_mutex_unlock(&table_lock);
	}
	if (error == 0)
		error = queue_open_channel(c, fd, g, why);
	return error == ETIMEDOUT ? ECONNREFUSED : error;
}

/* It sets stale if the agent has turned out not to know the queue any more. */
static int try_open(int flags, const struct guard *g, struct reason *why, bool *stale)
{
	struct channel *c = pool_take(sizeof *c);
	if (!c)
		return -1;
	c->token = random_word();
	c->users = 1;
	int fd = open_event_socket(c->token, flags);
	int error = fd < 0 ? errno : attach(c, fd, g, why);
	c->inode = inode_of(fd);
	if (error == 0 && !remember(fd, c, g))
		error = EMFILE;
	if (error == 0)
		return fd;
	*stale = c->queue && c->queue->refused;
	if (fd >= 0)
		syscall(SYS_close, fd);
	channel_put(c, g);
	errno = error;
	return -1;
}

/* It returns a descriptor, or -1 and errno. With no agent that is ECONNREFUSED, and the telling is left to the caller. */
int channel_open(int flags, const struct guard *g, struct reason *why)
{
	bool stale = false;
	watch_forks();
	int fd = try_open(flags, g, why, &stale);
	return stale ? try_open(flags, g, why, &stale) : fd;
}
