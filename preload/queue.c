/* A process's queues. It has one for each network namespace that it has channels in,
 * from the first of those until the last is closed. */
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct queue *queues;

static size_t size_with(uint32_t slots) { return offsetof(struct memory, slots) + slots * sizeof(struct slot); }

void queue_free(struct queue *q)
{
	if (q->memory)
		munmap(q->memory, size_with(q->mapped_slots));
	descriptor_close(&q->memfd);
	descriptor_close(&q->sender);
	descriptor_close(&q->keeper);
	descriptor_close(&q->conn);
	pool_give(q, sizeof *q);
}

/* The name lets a restarted agent find it. */
static int make_memfd(uint64_t token)
{
	struct sockaddr_un name;
	event_socket_name(token, &name);
	return (int)syscall(SYS_memfd_create, name.sun_path + 1, MFD_CLOEXEC | MFD_ALLOW_SEALING);
}

static int make_socket(uint64_t token) { return open_event_socket(token, O_CLOEXEC); }

/* Beyond RLIMIT_FSIZE the kernel would kill the program. The agent then sets the size, with the hello. */
static bool set_size(int memfd)
{
	struct rlimit limit;
	bool is_allowed = getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur >= sizeof(struct memory);
	return !is_allowed || ftruncate(memfd, sizeof(struct memory)) == 0;
}

/* Where RLIMIT_AS or RLIMIT_MEMLOCK leaves little, the queue has room for fewer channels. */
static bool map_memory(struct queue *q)
{
	enum { FEWEST_SLOTS = 8 };
	for (uint32_t slots = SLOTS; slots >= FEWEST_SLOTS; slots /= 8) {
		void *mapping = mmap(NULL, size_with(slots), PROT_READ | PROT_WRITE, MAP_SHARED, q->memfd.fd, 0);
		if (mapping != MAP_FAILED) {
			q->memory = mapping;
			q->mapped_slots = slots;
			return true;
		}
	}
	errno = ENOMEM;
	return false;
}

/* The seals let an agent trust it. */
static bool open_memory(struct queue *q)
{
	if (!descriptor_open(&q->memfd, make_memfd, q->token) || !set_size(q->memfd.fd))
		return false;
	return syscall(SYS_fcntl, q->memfd.fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) == 0 && map_memory(q);
}

/* It has an agent take a new queue. The caller then makes that ready, with the table locked. */
int queue_start(struct queue *q, const struct guard *g, struct reason *why)
{
	q->guard = g;
	int error = await_agent(q, true, why);
	if (error != 0)
		return error;
	/* A forked child takes the same lock, and may die with it. */
	pthread_mutexattr_t attributes;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	return pthread_mutex_init(&q->memory->lock, &attributes);
}

/* A name is seen only inside its namespace, so this also says whether the queue is the channel's. */
static bool connect_to_sender(int event_socket, const struct queue *q)
{
	struct sockaddr_un name;
	socklen_t size = event_socket_name(q->token, &name);
	return connect(event_socket, (struct sockaddr *)&name, size) == 0;
}

static struct queue *queue_new(int event_socket)
{
	struct queue *q = pool_take(sizeof *q);
	if (!q)
		return NULL;
	q->token = random_word();
	q->keeper_token = random_word();
	q->memfd.fd = q->sender.fd = q->keeper.fd = q->conn.fd = -1;
	bool is_open = open_memory(q) && descriptor_open(&q->sender, make_socket, q->token) &&
		       descriptor_open(&q->keeper, make_socket, q->keeper_token);
	if (!is_open || !connect_to_sender(event_socket, q)) {
		int error = errno;
		queue_free(q);
		errno = error;
		return NULL;
	}
	q->next = queues;
	queues = q;
	return q;
}

/* Half of the slots are left for closed channels that something still holds. */
static bool takes_channels(const struct queue *q)
{
	bool is_ours_alone = q->ready && !q->inherited && !q->memory->used_by_child;
	bool has_room = (uint32_t)q->users < q->mapped_slots / 2;
	return is_ours_alone && !q->refused && has_room && descriptor_is_ours(&q->sender) && descriptor_is_ours(&q->keeper);
}

/* It returns the queue for a new channel, or NULL and errno. */
struct queue *queue_get(int event_socket)
{
	struct queue *q = queues;
	while (q && !(takes_channels(q) && connect_to_sender(event_socket, q)))
		q = q->next;
	if (!q)
		q = queue_new(event_socket);
	if (q)
		q->users++;
	return q;
}

/* If it returns true, queue_free must follow. */
bool queue_put(struct queue *q)
{
	q->users--;
	if (q->users > 0)
		return false;
	struct queue **place = &queues;
	while (*place != q)
		place = &(*place)->next;
	*place = q->next;
	return true;
}

/* It returns the descriptor of the library's that has a number, or NULL. */
struct descriptor *queue_holding(int fd, struct queue **holder)
{
	for (struct queue *q = queues; q; q = q->next) {
		struct descriptor *all[] = {&q->memfd, &q->sender, &q->keeper, &q->conn};
		for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
			if (all[i]->fd == fd && descriptor_is_ours(all[i])) {
				*holder = q;
				return all[i];
			}
		}
	}
	return NULL;
}

/* The child keeps the queues for the channels that it has inherited, and connects when it uses one. */
void queues_in_child(void)
{
	for (struct queue *q = queues; q; q = q->next) {
		q->inherited = true;
		descriptor_close(&q->conn);
	}
}

/* The holder may be waiting for an agent. */
static int wait_for_lock(pthread_mutex_t *lock, const struct guard *g)
{
	enum { SECOND = 1000000000 };
	for (;;) {
		struct timespec until;
		clock_gettime(CLOCK_REALTIME, &until);
		until.tv_nsec += SIGNAL_CHECK_MS * 1000000L;
		until.tv_sec += until.tv_nsec / SECOND;
		until.tv_nsec %= SECOND;
		int error = pthread_mutex_timedlock(lock, &until);
		if (error != ETIMEDOUT)
			return error;
		guard_take_default_signals(g);
	}
}

void queue_lock(struct queue *q, const struct guard *g)
{
	int error = pthread_mutex_trylock(&q->memory->lock);
	if (error == EBUSY)
		error = wait_for_lock(&q->memory->lock, g);
	/* Each change to the memory is one store, so a dead holder has left nothing half done. */
	if (error == EOWNERDEAD)
		pthread_mutex_consistent(&q->memory->lock);
	q->guard = g;
	if (q->inherited)
		q->memory->used_by_child = true;
}

void queue_unlock(struct queue *q) { pthread_mutex_unlock(&q->memory->lock); }

/* The kernel's device never polls as writable. Nor does a socket whose peer has a full queue. */
static void fill_sender(int event_socket)
{
	while (send(event_socket, "", 0, MSG_DONTWAIT) == 0)
		continue;
}

/* A connected socket hears only the sender. If the next agent could not take that from us, it must be able to wake the program. */
static void disconnect_from_sender(int event_socket)
{
	struct sockaddr nobody = {.sa_family = AF_UNSPEC};
	(void)!connect(event_socket, &nobody, sizeof nobody);
}

int queue_open_channel(struct channel *c, int event_socket, const struct guard *g, struct reason *why)
{
	struct reply r;
	queue_lock(c->queue, g);
	int error = call_and_wait(c, &(struct call){.kind = CALL_OPEN, .may_yield = true}, &r, why);
	if (error == 0 && (r.error != 0 || r.response.size < 5)) {
		snprintf(why->text, sizeof why->text, "the agent refused: %.*s", (int)r.response.size, (const char *)r.response.at);
		error = ENODEV;
	}
	if (error == 0 && u32_at(r.response.at) >= c->queue->mapped_slots)
		error = ENOMEM;
	if (error == 0) {
		bool recoverable = r.response.at[4];
		c->slot = &c->queue->memory->slots[u32_at(r.response.at)];
		if (recoverable)
			fill_sender(event_socket);
		else
			disconnect_from_sender(event_socket);
	}
	queue_unlock(c->queue);
	return error;
}

void queue_close_channel(struct channel *c, const struct guard *g)
{
	struct queue *q = c->queue;
	struct call call = {.kind = CALL_CLOSE, .may_yield = true};
	struct reply r;
	/* A child that closes what it has never used must not slow its parent down. */
	if (!c->slot || (q->inherited && q->conn.fd < 0))
		return;
	queue_lock(q, g);
	if (call_has_room(q, &call))
		call_enqueue(c, &call);
	else
		call_and_wait(c, &call, &r, NULL);
	queue_unlock(q);
}

/* Disconnecting empties the event socket. The next hello tells the agent, which sends its events again. */
void queue_leave_reach(struct channel *c, int event_socket, const struct guard *g)
{
	struct queue *q = c->queue;
	queue_lock(q, g);
	disconnect_from_sender(event_socket);
	q->out_of_reach = true;
	descriptor_close(&q->conn);
	wake(q);
	queue_unlock(q);
}
