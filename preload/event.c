/* The event socket. An event there is its number, what GET_EVENT answers, and a grant.
 * A datagram of one byte is from an agent that lacks our memory, and an empty one only wakes a thread. */
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { NUMBER_SIZE = 4, AT_ID = NUMBER_SIZE + 8, FROM_NEW_AGENT = 1 };

/* The number of the first event that the program may still have. */
static uint32_t next_number(const struct channel *c)
{
	uint32_t taken = c->slot->taken, first_valid = c->slot->first_valid;
	return reached(taken, first_valid) ? taken : first_valid;
}

static bool is_valid(const struct channel *c, const uint8_t *datagram, ssize_t size)
{
	return size >= NUMBER_SIZE && reached(u32_at(datagram), next_number(c));
}

/* Without a valid event the descriptor must not be readable. */
static void discard_invalid(struct channel *c, int event_socket)
{
	for (;;) {
		uint8_t start[NUMBER_SIZE];
		ssize_t size = recv(event_socket, start, sizeof start, MSG_PEEK | MSG_DONTWAIT);
		if (size < 0 || is_valid(c, start, size))
			return;
		recv(event_socket, start, sizeof start, MSG_DONTWAIT);
		if (size == FROM_NEW_AGENT)
			wake(c->queue);
	}
}

void event_discard_withdrawn(struct channel *c, int event_socket)
{
	uint32_t next = next_number(c);
	if (next != c->slot->taken) {
		discard_invalid(c, event_socket);
		c->slot->taken = next;
	}
}

bool event_is_announced(const struct channel *c, uint32_t id)
{
	uint32_t announced = c->slot->announced;
	for (uint32_t number = next_number(c); !reached(number, announced); number++)
		if (c->slot->ids[number % WINDOW] == id)
			return true;
	return false;
}

/* It does not wait. */
int event_take(struct channel *c, int event_socket, void *response, size_t room)
{
	struct queue *q = c->queue;
	ssize_t size;
	do {
		size = recv(event_socket, q->input, sizeof q->input, MSG_DONTWAIT);
		if (size < 0)
			return errno;
		if (size == FROM_NEW_AGENT && wake(q) != 0)
			return ENODEV;
	} while (size < NUMBER_SIZE + EVENT_SIZE || !is_valid(c, q->input, size));

	uint32_t taken = u32_at(q->input) + 1;
	c->slot->taken = taken;
	memcpy(response, q->input + NUMBER_SIZE, room < EVENT_SIZE ? room : EVENT_SIZE);
	grant_store(c, (struct span){q->input + NUMBER_SIZE + EVENT_SIZE, (size_t)size - NUMBER_SIZE - EVENT_SIZE});
	if (reached(taken, c->slot->wake_at))
		wake_if_asleep(q);
	if (reached(c->slot->repeated, taken))
		discard_invalid(c, event_socket);
	return 0;
}

static bool is_first_announced(const struct channel *c, uint32_t id)
{
	uint32_t next = next_number(c);
	return !reached(next, c->slot->announced) && c->slot->ids[next % WINDOW] == id;
}

/* A thread that poll has woken for an event would wait for ever if a destroy then removed it.
 * So the agent is told to send no more of the ID's events, and the channel's reader
 * gets 20 ms to take those that it has announced, with the queue unlocked. */
void event_begin_destroy(struct channel *c, uint32_t id)
{
	enum { PAUSES = 200, PAUSE_NS = 100000 };
	for (int pauses = 0;; pauses++) {
		/* This comes before each look, since another thread's destroy may have run in the pause. */
		c->slot->destroying = id;
		bool has_other_reader = c->reader && c->reader != pthread_self();
		if (!has_other_reader || !is_first_announced(c, id))
			return;
		if (pauses == PAUSES) {
			c->reader = 0;
			return;
		}
		const struct guard *g = c->queue->guard;
		queue_unlock(c->queue);
		nanosleep(&(struct timespec){.tv_nsec = PAUSE_NS}, NULL);
		queue_lock(c->queue, g);
	}
}

void event_end_destroy(struct channel *c) { c->slot->destroying = 0; }

/* A request names a new ID, and so is never its listener's own event. */
static bool is_next_for(const struct channel *c, int event_socket, uint32_t id)
{
	uint8_t start[AT_ID + 4];
	ssize_t size = recv(event_socket, start, sizeof start, MSG_PEEK | MSG_DONTWAIT);
	return size == sizeof start && is_valid(c, start, size) && u32_at(start + AT_ID) == id;
}

/* It takes the ID's events that are first in the socket, and returns their count. */
uint32_t event_drop(struct channel *c, int event_socket, uint32_t id)
{
	uint32_t count = 0;
	uint8_t unused;
	while (is_first_announced(c, id) && is_next_for(c, event_socket, id) && event_take(c, event_socket, &unused, 0) == 0)
		count++;
	return count;
}

static void wake_next_reader(struct channel *c, int event_socket)
{
	discard_invalid(c, event_socket);
	uint8_t byte;
	bool has_event = recv(event_socket, &byte, 1, MSG_PEEK | MSG_DONTWAIT) >= 0;
	if (has_event && descriptor_is_ours(&c->queue->sender)) {
		struct sockaddr_un name;
		socklen_t size = event_socket_name(c->token, &name);
		sendto(c->queue->sender.fd, "", 0, MSG_DONTWAIT, (struct sockaddr *)&name, size);
		c->slot->repeated = c->slot->announced;
	}
}

/* An event wakes one sleeper. If that one has been cancelled, it must wake another. */
static void pass_on_wake_up(void *event_socket)
{
	int fd = *(int *)event_socket;
	struct guard g;
	guard_enter(&g);
	struct channel *c = channel_get(fd, &g);
	if (c) {
		queue_lock(c->queue, &g);
		wake_next_reader(c, fd);
		queue_unlock(c->queue);
		channel_put(c, &g);
	}
	guard_leave(&g);
}

/* pthread_cleanup_push is a macro that differs between glibc and musl. Both export these. */
struct cleanup {
	void *words[4];
};
extern void push_cleanup(struct cleanup *, void (*)(void *), void *) __asm__("_pthread_cleanup_push") __attribute__((weak));
extern void pop_cleanup(struct cleanup *, int run) __asm__("_pthread_cleanup_pop") __attribute__((weak));

/* It waits, fails, or is interrupted or cancelled just as the kernel's device would. So
 * the caller must hold nothing. EBADF means that another thread has closed the channel. */
int event_wait(int event_socket)
{
	long flags = syscall(SYS_fcntl, event_socket, F_GETFL);
	if (flags >= 0 && flags & O_NONBLOCK)
		return EAGAIN;
	struct cleanup cleanup;
	uint8_t byte;
	push_cleanup(&cleanup, pass_on_wake_up, &event_socket);
	int error = recv(event_socket, &byte, 1, MSG_PEEK) < 0 ? errno : 0;
	pop_cleanup(&cleanup, 0);
	return error;
}
