/* One process's connection to the agent, and its repair after a restart. */
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum {
	PROTOCOL_VERSION = 1,
	DIALECT_COMMANDS = 2,
	/* How long a command waits for an agent that has gone. */
	REATTACH_MS = 120000,
	RETRY_MS = 10,
};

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

void conn_close(struct channel *c)
{
	int conn = atomic_exchange(&c->conn, -1);
	if (conn >= 0)
		syscall(SYS_close, conn);
}

static void sleep_before_retry(void) { nanosleep(&(struct timespec){.tv_nsec = RETRY_MS * 1000000L}, NULL); }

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

/* One frame is on its way. An empty one, before or after it, says that the
 * prefetched answers are outdated. */
static bool receive_frame(struct channel *c, struct span *frame, bool *invalidated_since)
{
	const uint8_t *start = c->input, *end = c->input;
	while (end - start < 2 || (size_t)(end - start) < 2 + u16_at(start)) {
		/* A wait in recv is also woken, for nothing, when the agent reads the command. */
		poll(&(struct pollfd){.fd = c->conn, .events = POLLIN}, 1, -1);
		ssize_t n = recv(c->conn, (void *)end, (size_t)(c->input + sizeof c->input - end), 0);
		if (n == 0 || (n < 0 && errno != EINTR))
			return false;
		if (n > 0)
			end += n;
		if (start == c->input && end - start >= 2 && u16_at(start) == 0) {
			prefetch_forget_answers(c);
			start += 2;
		}
	}
	*frame = (struct span){start + 2, u16_at(start)};
	*invalidated_since = end > frame->at + frame->size;
	return true;
}

/* ECONNREFUSED means that no agent answered, and ENODEV that one refused us. */
static int conn_connect(struct channel *c, char *why, size_t why_size)
{
	static const char name[] = "\0rdma-cm";
	prefetch_forget_answers(c);
	struct sockaddr_un agent = {.sun_family = AF_UNIX};
	memcpy(agent.sun_path, name, sizeof name - 1);
	c->conn = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (c->conn < 0)
		return errno;

	uint8_t hello[25] = {23, 0, PROTOCOL_VERSION, DIALECT_COMMANDS, c->known};
	memcpy(hello + 5, &c->token, 8);
	memcpy(hello + 13, &c->process_number, 4);
	memcpy(hello + 17, &c->keeper->token, 8);
	struct span answer = {0};
	bool invalidated;
	int rc;
	do
		rc = connect(c->conn, (struct sockaddr *)&agent, offsetof(struct sockaddr_un, sun_path) + sizeof name - 1);
	while (rc < 0 && errno == EINTR);
	if (rc == 0) {
		/* A refusal can be there to read even if the send fails. */
		send_all(c->conn, hello, sizeof hello);
		receive_frame(c, &answer, &invalidated);
	}
	if (answer.size >= 1 && answer.at[0] == 0) {
		c->known = true;
		return 0;
	}
	conn_close(c);
	if (answer.size >= 3)
		snprintf(why, why_size, "the agent refused: %.*s", (int)answer.size - 3, (const char *)answer.at + 3);
	return answer.size < 1 ? ECONNREFUSED : ENODEV;
}

/* The agent gives the loopback interface of each pod that it serves this second name, which outlives it. */
static bool pod_has_agent(int any_socket)
{
	struct ifreq request = {.ifr_name = "rdma-cm-agent"};
	return syscall(SYS_ioctl, any_socket, SIOCGIFINDEX, &request) == 0;
}

/* conn_open is conn.connect for a new channel. It waits for an agent only in a pod that has one. */
int conn_open(struct channel *c, int event_socket, char *why, size_t why_size)
{
	for (int waited = 0;; waited += RETRY_MS) {
		int error = conn_connect(c, why, why_size);
		if (error != ECONNREFUSED || waited >= REATTACH_MS || !pod_has_agent(event_socket))
			return error;
		sleep_before_retry();
	}
}

/* take_field takes a 16-bit length, and that many bytes, off the front. */
static bool take_field(struct span *from, struct span *part)
{
	if (from->size < 2 || from->size < 2 + u16_at(from->at))
		return false;
	*part = (struct span){from->at + 2, u16_at(from->at)};
	*from = (struct span){part->at + part->size, from->size - 2 - part->size};
	return true;
}

static bool parse_reply(struct span frame, struct reply *r)
{
	if (frame.size < 8)
		return false;
	*r = (struct reply){.error = frame.at[0], .epoch = frame.at[1], .remove_signal = frame.at[2], .refetch = frame.at[3],
			    .changed = u32_at(frame.at + 4), .answers = {frame.at + 8, frame.size - 8}};
	return take_field(&r->answers, &r->response) && take_field(&r->answers, &r->events);
}

static bool exchange(struct channel *c, int event_socket, uint64_t from, const void *command, size_t size, struct reply *r)
{
	uint8_t out[2 + MAX_FRAME];
	uint16_t length = (uint16_t)(17 + size);
	uint32_t taken;
	out[18] = prefetch_wanted(c, &taken);
	memcpy(out, &length, 2);
	memcpy(out + 2, &c->seq, 4);
	memcpy(out + 6, &from, 8);
	memcpy(out + 14, &taken, 4);
	if (size > 0)
		memcpy(out + 19, command, size);
	struct span frame;
	bool invalidated;
	if (!send_all(c->conn, out, 2u + length) || !receive_frame(c, &frame, &invalidated) || !parse_reply(frame, r)) {
		conn_close(c);
		return false;
	}
	if (invalidated) {
		prefetch_forget_answers(c);
		r->answers.size = 0;
	}
	prefetch_store(c, event_socket, r);
	return true;
}

/* resync gives back the prefetched events, and has the agent signal the event socket afresh. */
static bool resync(struct channel *c, int event_socket)
{
	struct reply r;
	uint8_t signal_byte;
	prefetch_forget(c);
	while (recv(event_socket, &signal_byte, 1, MSG_DONTWAIT) >= 0)
		continue;
	if (!exchange(c, event_socket, 0, NULL, 0, &r))
		return false;
	/* The agent may have signalled once more before it heard of this. */
	if (recv(event_socket, &signal_byte, 1, MSG_PEEK | MSG_DONTWAIT) == 1 && signal_byte != r.epoch)
		recv(event_socket, &signal_byte, 1, MSG_DONTWAIT);
	return true;
}

/* After a restart neither side knows how many signals the event socket holds. */
static int reattach(struct channel *c, int event_socket)
{
	for (int waited = 0; c->conn < 0; waited += RETRY_MS) {
		int error = conn_connect(c, NULL, 0);
		if (error == 0)
			resync(c, event_socket);
		else if (error != ECONNREFUSED)
			return error;
		else if (waited >= REATTACH_MS)
			return ETIMEDOUT;
		else
			sleep_before_retry();
	}
	return 0;
}

/* A command keeps its number when it is sent again, so the agent runs it once. */
int conn_call(struct channel *c, int event_socket, uint64_t from, const void *command, size_t size, struct reply *r)
{
	c->seq++;
	for (;;) {
		int error = reattach(c, event_socket);
		if (error != 0 || exchange(c, event_socket, from, command, size, r))
			return error;
	}
}

int conn_resync(struct channel *c, int event_socket)
{
	return c->conn >= 0 && resync(c, event_socket) ? 0 : reattach(c, event_socket);
}
