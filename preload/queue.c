/* A process's queues. It has one for each network namespace that it has channels in,
 * from the first of those until the last is closed. */
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct queue *queues;

void queue_free(struct queue *q)
{
	if (q->memory)
		munmap(q->memory, sizeof *q->memory);
	close_if_ours(&q->memfd);
	close_if_ours(&q->sender);
	close_if_ours(&q->keeper);
	close_if_ours(&q->conn);
	free(q);
}

/* The name lets a restarted agent find it, and the seals let an agent trust it. */
static bool open_memory(struct queue *q)
{
	struct sockaddr_un name;
	event_socket_name(q->token, &name);
	int fd = (int)syscall(SYS_memfd_create, name.sun_path + 1, MFD_CLOEXEC | MFD_ALLOW_SEALING);
	q->memfd = describe(fd);
	if (fd < 0 || ftruncate(fd, sizeof *q->memory) < 0 || syscall(SYS_fcntl, fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) < 0)
		return false;
	void *mapping = mmap(NULL, sizeof *q->memory, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (mapping == MAP_FAILED)
		return false;
	q->memory = mapping;

	/* A forked child takes the same lock, and may die with it. */
	pthread_mutexattr_t attributes;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	errno = pthread_mutex_init(&q->memory->lock, &attributes);
	return errno == 0;
}

static bool open_socket(struct descriptor *d, uint64_t token)
{
	*d = describe(open_event_socket(token, O_CLOEXEC));
	return d->fd >= 0;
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
	struct queue *q = calloc(1, sizeof *q);
	if (!q)
		return NULL;
	q->token = random_word();
	q->keeper_token = random_word();
	q->memfd.fd = q->sender.fd = q->keeper.fd = q->conn.fd = -1;
	if (!open_memory(q) || !open_socket(&q->sender, q->token) || !open_socket(&q->keeper, q->keeper_token) || !connect_to_sender(event_socket, q)) {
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
	bool is_ours_alone = !q->inherited && !q->memory->used_by_child;
	return is_ours_alone && !q->refused && q->users < SLOTS / 2 && inode_of(q->sender.fd) == q->sender.inode;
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

/* The child keeps the queues for the channels that it has inherited, and connects when it uses one. */
void queues_in_child(void)
{
	for (struct queue *q = queues; q; q = q->next) {
		q->inherited = true;
		close_if_ours(&q->conn);
	}
}

void queue_lock(struct queue *q)
{
	/* Each change to the memory is one store, so a dead holder has left nothing half done. */
	if (pthread_mutex_lock(&q->memory->lock) == EOWNERDEAD)
		pthread_mutex_consistent(&q->memory->lock);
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

int queue_open_channel(struct channel *c, int event_socket, struct reason *why)
{
	struct reply r;
	queue_lock(c->queue);
	int error = call_and_wait(c, &(struct call){.kind = CALL_OPEN}, &r, why);
	if (error == 0 && (r.error != 0 || r.response.size < 5)) {
		snprintf(why->text, sizeof why->text, "the agent refused: %.*s", (int)r.response.size, (const char *)r.response.at);
		error = ENODEV;
	}
	if (error == 0) {
		bool recoverable = r.response.at[4];
		c->slot = &c->queue->memory->slots[u32_at(r.response.at) % SLOTS];
		if (recoverable)
			fill_sender(event_socket);
		else
			disconnect_from_sender(event_socket);
	}
	queue_unlock(c->queue);
	return error;
}

void queue_close_channel(struct channel *c)
{
	struct queue *q = c->queue;
	struct call call = {.kind = CALL_CLOSE};
	struct reply r;
	/* A child that closes what it has never used must not slow its parent down. */
	if (!c->slot || (q->inherited && q->conn.fd < 0))
		return;
	queue_lock(q);
	if (call_has_room(q, &call))
		call_enqueue(c, &call);
	else
		call_and_wait(c, &call, &r, NULL);
	queue_unlock(q);
}
