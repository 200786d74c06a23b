/* One process's connection to the agent, and its repair after a restart. */
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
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

void line_close(struct channel *c)
{
	if (c->line >= 0)
		syscall(SYS_close, c->line);
	c->line = -1;
}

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

static size_t u16_at(const uint8_t *b) { return (size_t)b[0] | (size_t)b[1] << 8; }

/* Only one frame is ever on its way, so this cannot read past its end. */
static ssize_t receive_frame(int fd, uint8_t frame[2 + MAX_FRAME])
{
	size_t have = 0;
	while (have < 2 || have < 2 + u16_at(frame)) {
		ssize_t n = recv(fd, frame + have, 2 + MAX_FRAME - have, 0);
		if (n == 0 || (n < 0 && errno != EINTR))
			return -1;
		if (n > 0)
			have += (size_t)n;
	}
	return (ssize_t)u16_at(frame);
}

/* ECONNREFUSED means that no agent answered, and ENODEV that one refused us. */
int line_connect(struct channel *c, char *why, size_t why_size)
{
	static const char name[] = "\0rdma-cm";
	struct sockaddr_un agent = {.sun_family = AF_UNIX};
	memcpy(agent.sun_path, name, sizeof name - 1);
	c->line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (c->line < 0)
		return errno;

	uint8_t frame[2 + MAX_FRAME] = {15, 0, PROTOCOL_VERSION, DIALECT_COMMANDS, c->known};
	memcpy(frame + 5, &c->token, 8);
	memcpy(frame + 13, &c->line_number, 4);
	ssize_t size = -1;
	int rc;
	do
		rc = connect(c->line, (struct sockaddr *)&agent, offsetof(struct sockaddr_un, sun_path) + sizeof name - 1);
	while (rc < 0 && errno == EINTR);
	if (rc == 0) {
		/* A refusal can be there to read even if the send fails. */
		send_all(c->line, frame, 17);
		size = receive_frame(c->line, frame);
	}
	if (size >= 1 && frame[2] == 0) {
		c->known = true;
		return 0;
	}
	line_close(c);
	if (size >= 3)
		snprintf(why, why_size, "the agent refused: %.*s", (int)size - 3, (const char *)frame + 5);
	return size < 1 ? ECONNREFUSED : ENODEV;
}

static bool exchange(struct channel *c, int beacon, uint64_t from, const void *command, size_t size, struct reply *r)
{
	uint16_t length = (uint16_t)(12 + size);
	memcpy(r->frame, &length, 2);
	memcpy(r->frame + 2, &c->seq, 4);
	memcpy(r->frame + 6, &from, 8);
	if (size > 0)
		memcpy(r->frame + 14, command, size);
	ssize_t got = send_all(c->line, r->frame, 2u + length) ? receive_frame(c->line, r->frame) : -1;
	if (got < 4 || 4 + u16_at(r->frame + 4) > (size_t)got) {
		line_close(c);
		return false;
	}
	r->error = r->frame[2];
	r->response = r->frame + 6;
	r->response_size = u16_at(r->frame + 4);
	if (r->frame[3]) {
		char ring;
		recv(beacon, &ring, 1, MSG_DONTWAIT);
	}
	c->foreseen_size = (size_t)got - 4 - r->response_size;
	memcpy(c->foreseen, r->response + r->response_size, c->foreseen_size);
	return true;
}

static bool resync(struct channel *c, int beacon)
{
	struct reply r;
	char ring;
	while (recv(beacon, &ring, 1, MSG_DONTWAIT) >= 0)
		continue;
	return exchange(c, beacon, 0, NULL, 0, &r);
}

/* After a restart neither side knows how many rings the beacon holds. */
static int reattach(struct channel *c, int beacon)
{
	for (int waited = 0; c->line < 0; waited += RETRY_MS) {
		int error = line_connect(c, NULL, 0);
		if (error == 0)
			resync(c, beacon);
		else if (error != ECONNREFUSED)
			return error;
		else if (waited >= REATTACH_MS)
			return ETIMEDOUT;
		else
			nanosleep(&(struct timespec){.tv_nsec = RETRY_MS * 1000000L}, NULL);
	}
	return 0;
}

/* A command keeps its number when it is sent again, so the agent runs it once. */
int line_call(struct channel *c, int beacon, uint64_t from, const void *command, size_t size, struct reply *r)
{
	c->seq++;
	for (;;) {
		int error = reattach(c, beacon);
		if (error != 0 || exchange(c, beacon, from, command, size, r))
			return error;
	}
}

int line_resync(struct channel *c, int beacon)
{
	return c->line >= 0 && resync(c, beacon) ? 0 : reattach(c, beacon);
}
