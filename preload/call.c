/* Calls to the agent: queued in the ring, or sent on the connection and waited for. */
#include "channel.h"

#include <errno.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* How long a call waits for an agent that has gone. */
enum { REATTACH_MS = 120000, RETRY_MS = 10 };

static bool send_all(int fd, const uint8_t *b, size_t size)
{
	while (size > 0) {
		ssize_t n = send(fd, b, size, MSG_NOSIGNAL);
		if (n < 0 && errno != EINTR)
			return false;
		if (n > 0) {
			b += n;
			size -= (size_t)n;
		}
	}
	return true;
}

/* One frame is on its way, and nothing follows it. */
static bool receive_frame(struct queue *q, struct span *frame)
{
	size_t have = 0;
	while (have < 2 || have < 2 + u16_at(q->input)) {
		/* A wait in recv is also woken, for nothing, when the agent reads the call. */
		while (poll(&(struct pollfd){.fd = q->conn.fd, .events = POLLIN}, 1, SIGNAL_CHECK_MS) == 0)
			guard_take_default_signals(q->guard);
		ssize_t n = recv(q->conn.fd, q->input + have, sizeof q->input - have, 0);
		if (n == 0 || (n < 0 && errno != EINTR))
			return false;
		if (n > 0)
			have += (size_t)n;
	}
	*frame = (struct span){q->input + 2, u16_at(q->input)};
	return true;
}

static void send_hello(const struct queue *q)
{
	uint8_t hello[26] = {sizeof hello - 2, 0, PROTOCOL_VERSION, DIALECT_QUEUED, q->known};
	memcpy(hello + 5, &q->token, 8);
	memcpy(hello + 17, &q->keeper_token, 8);
	hello[25] = q->out_of_reach;

	int files[2] = {q->sender.fd, q->memfd.fd};
	_Alignas(struct cmsghdr) uint8_t control[CMSG_SPACE(sizeof files)] = {0};
	struct cmsghdr *rights = (struct cmsghdr *)control;
	*rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof files), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(rights), files, sizeof files);
	struct msghdr message = {.msg_iov = &(struct iovec){hello, sizeof hello}, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
	/* If the program has closed them, the agent must already have them. */
	if (!descriptor_is_ours(&q->sender) || !descriptor_is_ours(&q->memfd))
		message.msg_controllen = 0;
	/* The agent then closes its end too, unless it has left a refusal to read. */
	if (sendmsg(q->conn.fd, &message, MSG_NOSIGNAL) < 0)
		shutdown(q->conn.fd, SHUT_WR);
}

static int make_stream(uint64_t unused)
{
	(void)unused;
	return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
}

/* ECONNREFUSED means that no agent answered, and ENODEV that one refused us. why may be NULL. */
static int connect_to_agent(struct queue *q, struct reason *why)
{
	static const char name[] = "\0rdma-cm";
	struct sockaddr_un agent = {.sun_family = AF_UNIX};
	memcpy(agent.sun_path, name, sizeof name - 1);
	if (!descriptor_open(&q->conn, make_stream, 0))
		return errno;

	struct span answer = {0};
	int rc;
	do
		rc = connect(q->conn.fd, (struct sockaddr *)&agent, offsetof(struct sockaddr_un, sun_path) + sizeof name - 1);
	while (rc < 0 && errno == EINTR);
	if (rc == 0) {
		send_hello(q);
		receive_frame(q, &answer);
	}
	if (answer.size >= 1 && answer.at[0] == 0) {
		q->known = true;
		return 0;
	}
	descriptor_close(&q->conn);
	if (answer.size < 3)
		return ECONNREFUSED;
	q->refused = q->known;
	if (why)
		snprintf(why->text, sizeof why->text, "the agent refused: %.*s", (int)answer.size - 3, (const char *)answer.at + 3);
	return ENODEV;
}

/* The agent gives the loopback interface of each pod that it serves this second name, which outlives it. */
static bool pod_has_agent(const struct queue *q)
{
	struct ifreq request = {.ifr_name = "rdma-cm-agent"};
	return syscall(SYS_ioctl, q->sender.fd, SIOCGIFINDEX, &request) == 0;
}

static void sleep_before_retry(struct queue *q, bool may_yield)
{
	const struct timespec pause = {.tv_nsec = RETRY_MS * 1000000L};
	const struct guard *g = q->guard;
	if (!may_yield) {
		nanosleep(&pause, NULL);
		guard_take_default_signals(g);
	} else if (!q->ready) {
		guard_sleep(g, pause);
	} else {
		queue_unlock(q);
		guard_sleep(g, pause);
		queue_lock(q, g);
	}
}

/* A new queue waits only in a pod that has an agent. */
int await_agent(struct queue *q, bool may_yield, struct reason *why)
{
	for (int waited = 0; !descriptor_is_ours(&q->conn); waited += RETRY_MS) {
		q->conn.fd = -1;
		int error = connect_to_agent(q, why);
		if (error != ECONNREFUSED || (!q->known && !pod_has_agent(q)))
			return error;
		if (waited >= REATTACH_MS)
			return ETIMEDOUT;
		sleep_before_retry(q, may_yield);
	}
	return 0;
}

/* It does not wait for an agent that is away: the next one reads the ring unasked. */
int wake(struct queue *q)
{
	static const uint8_t empty_frame[2];
	if (descriptor_is_ours(&q->conn) && send_all(q->conn.fd, empty_frame, sizeof empty_frame))
		return 0;
	descriptor_close(&q->conn);
	return connect_to_agent(q, NULL) == ENODEV ? ENODEV : 0;
}

int wake_if_asleep(struct queue *q) { return atomic_exchange(&q->memory->asleep, 0) || q->conn.fd < 0 ? wake(q) : 0; }

static size_t frame_size(const struct call *call) { return sizeof(struct call_header) + call->command.size; }

/* It gives the call the next number. */
static void write_frame(uint8_t *frame, const struct channel *c, const struct call *call)
{
	c->queue->memory->seq++;
	struct call_header header = {(uint16_t)(frame_size(call) - 2), call->kind, c->queue->memory->seq, c->token, call->argument};
	memcpy(frame, &header, sizeof header);
	if (call->command.size > 0)
		memcpy(frame + sizeof header, call->command.at, call->command.size);
}

bool call_has_room(const struct queue *q, const struct call *call)
{
	uint32_t used = q->memory->tail - q->memory->head;
	return used + frame_size(call) <= RING_SIZE;
}

/* The ring must have room. */
int call_enqueue(struct channel *c, const struct call *call)
{
	struct memory *m = c->queue->memory;
	uint8_t frame[2 + MAX_FRAME];
	write_frame(frame, c, call);
	size_t size = frame_size(call), start = m->tail % RING_SIZE;
	size_t before_wrap = size < RING_SIZE - start ? size : RING_SIZE - start;
	memcpy(m->ring + start, frame, before_wrap);
	memcpy(m->ring, frame + before_wrap, size - before_wrap);
	m->tail += (uint32_t)size;
	return wake_if_asleep(c->queue);
}

static bool parse_reply(struct span frame, struct reply *r)
{
	if (frame.size < 3 || frame.size < 3 + u16_at(frame.at + 1))
		return false;
	r->error = frame.at[0];
	r->response = (struct span){frame.at + 3, u16_at(frame.at + 1)};
	r->grant = (struct span){r->response.at + r->response.size, frame.size - 3 - r->response.size};
	return true;
}

/* Once an agent may have a call, it keeps its number and the lock until it is answered, so that it runs once. */
int call_and_wait(struct channel *c, const struct call *call, struct reply *r, struct reason *why)
{
	struct queue *q = c->queue;
	uint8_t frame[2 + MAX_FRAME];
	for (bool was_sent = false;;) {
		int error = await_agent(q, call->may_yield && !was_sent, why);
		if (error != 0)
			return error;
		if (!was_sent)
			write_frame(frame, c, call);
		struct span answer;
		if (send_all(q->conn.fd, frame, frame_size(call))) {
			was_sent = true;
			if (receive_frame(q, &answer) && parse_reply(answer, r))
				return 0;
		} else if (!was_sent) {
			q->memory->seq--;
		}
		descriptor_close(&q->conn);
	}
}
