/* What write does on a channel. The agent cannot follow the program's pointers,
 * so this file knows where commands keep them, and no more. */
#include "channel.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

/* From rdma_user_cm.h. Offsets count from the start of the 8-byte header. */
enum {
	CREATE_ID = 0,
	DESTROY_ID = 1,
	QUERY_ROUTE = 5,
	INIT_QP_ATTR = 11,
	GET_EVENT = 12,
	SET_OPTION = 14,
	MIGRATE_ID = 18,
	QUERY = 19,

	HEADER = 8,
	AT_ID = 16,
	AT_ARGUMENT = 20,
	AT_OPTION_SIZE = 28,
	MAX_COMMAND = 512,
	MAX_OPTION = 1024,
	/* An answer that came with an event is not used once it is this old. */
	FORESEEN_MS = 40,
};

struct command {
	uint8_t bytes[MAX_COMMAND + MAX_OPTION];
	size_t size, room;
	uint32_t number;
	void *response;
	uint64_t from;
};

static uint32_t u32_at(const uint8_t *b)
{
	uint32_t v;
	memcpy(&v, b, sizeof v);
	return v;
}

static void *pointer_at(const uint8_t *b)
{
	uint64_t v;
	memcpy(&v, b, sizeof v);
	return (void *)(uintptr_t)v;
}

static int64_t now_ms(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
	return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int parse(struct command *cmd, const uint8_t *buf, size_t size)
{
	if (size < HEADER)
		return EINVAL;
	cmd->number = u32_at(buf);
	cmd->size = HEADER + (u32_at(buf + 4) & 0xffff);
	cmd->room = u32_at(buf + 4) >> 16;
	cmd->response = NULL;
	cmd->from = 0;
	if (cmd->size > size || cmd->size > MAX_COMMAND)
		return EINVAL;
	memset(cmd->bytes, 0, AT_OPTION_SIZE + 4);
	memcpy(cmd->bytes, buf, cmd->size);

	switch (cmd->number) {
	case SET_OPTION: {
		const void *value = pointer_at(cmd->bytes + HEADER);
		size_t length = u32_at(cmd->bytes + AT_OPTION_SIZE);
		if (length > MAX_OPTION)
			return EINVAL;
		if (length > 0 && !value)
			return EFAULT;
		if (length > 0)
			memcpy(cmd->bytes + cmd->size, value, length);
		cmd->size += length;
		return 0;
	}
	case MIGRATE_ID: {
		struct channel *old = channel_get((int)u32_at(cmd->bytes + AT_ARGUMENT));
		if (!old)
			return EINVAL;
		cmd->from = old->token;
		channel_put(old);
		break;
	}
	case CREATE_ID:
	case DESTROY_ID:
	case QUERY_ROUTE:
	case INIT_QP_ATTR:
	case GET_EVENT:
	case QUERY:
		break;
	default:
		return 0;
	}
	cmd->response = pointer_at(cmd->bytes + HEADER + (cmd->number == CREATE_ID ? 8 : 0));
	return cmd->response ? 0 : EFAULT;
}

/* Each foreseen answer is a command, an ID, an argument, a length and a response. */
static bool answer_locally(struct channel *c, const struct command *cmd)
{
	if ((cmd->number != QUERY && cmd->number != INIT_QP_ATTR) || now_ms() - c->foreseen_at > FORESEEN_MS)
		return false;
	for (size_t at = 0; at + 16 <= c->foreseen_size;) {
		const uint8_t *entry = c->foreseen + at;
		size_t length = u32_at(entry + 12);
		at += 16 + length;
		if (at <= c->foreseen_size && length <= cmd->room && u32_at(entry) == cmd->number &&
		    memcmp(entry + 4, cmd->bytes + AT_ID, 8) == 0) {
			memcpy(cmd->response, entry + 16, length);
			return true;
		}
	}
	return false;
}

/* A thread cancelled halfway would leave the lock held and the line out of step. */
static int lock(struct channel *c)
{
	int cancellation;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	pthread_mutex_lock(&c->lock);
	return cancellation;
}

static void unlock(struct channel *c, int cancellation)
{
	pthread_mutex_unlock(&c->lock);
	pthread_setcancelstate(cancellation, NULL);
}

static int run(struct channel *c, int fd, const struct command *cmd)
{
	int cancellation = lock(c), error = 0;
	if (!answer_locally(c, cmd)) {
		struct reply r;
		error = line_call(c, fd, cmd->from, cmd->bytes, cmd->size, &r);
		c->foreseen_at = now_ms();
		if (error == 0 && (error = r.error) == 0 && cmd->response)
			memcpy(cmd->response, r.response, r.response_size < cmd->room ? r.response_size : cmd->room);
		/* A ring without an event must not keep the descriptor readable. */
		char ring;
		if (error == EAGAIN && recv(fd, &ring, 1, MSG_PEEK | MSG_DONTWAIT) >= 0)
			line_resync(c, fd);
	}
	unlock(c, cancellation);
	return error;
}

/* An ID takes its events along, so its old channel may have none left. */
static void resync(int fd)
{
	struct channel *c = channel_get(fd);
	if (c) {
		int cancellation = lock(c);
		line_resync(c, fd);
		unlock(c, cancellation);
		channel_put(c);
	}
}

ssize_t channel_write(struct channel *c, int fd, const void *buf, size_t size)
{
	struct command cmd;
	int error = parse(&cmd, buf, size);
	while (error == 0) {
		/* This waits, fails or is interrupted just as the kernel's device would. */
		char ring;
		if (cmd.number == GET_EVENT && recv(fd, &ring, 1, MSG_PEEK) < 0)
			return -1;
		error = run(c, fd, &cmd);
		if (error == 0 && cmd.number == MIGRATE_ID)
			resync((int)u32_at(cmd.bytes + AT_ARGUMENT));
		if (error == 0)
			return (ssize_t)size;
		/* Another thread took the event. */
		if (cmd.number == GET_EVENT && error == EAGAIN)
			error = 0;
	}
	errno = error;
	return -1;
}
