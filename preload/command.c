/* What write does on a channel. The agent cannot follow the program's pointers,
 * so this file knows where commands keep them, and no more. */
#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From rdma_user_cm.h. Offsets count from the start of the 8-byte header. */
enum {
	CREATE_ID = 0,
	DESTROY_ID = 1,
	QUERY_ROUTE = 5,
	INIT_QP_ATTR = 11,
	GET_EVENT = 12,
	SET_OPTION = 14,
	JOIN_IP_MCAST = 16,
	LEAVE_MCAST = 17,
	MIGRATE_ID = 18,
	QUERY = 19,
	JOIN_MCAST = 22,

	HEADER = 8,
	AT_ID = 16,
	AT_ARGUMENT = 20,
	AT_OPTION_SIZE = 28,
	MAX_COMMAND = 512,
	MAX_OPTION = 1024,
};

struct command {
	uint8_t bytes[MAX_COMMAND + MAX_OPTION];
	size_t size, room;
	uint32_t number;
	void *response;
	uint64_t from;
};

static void *pointer_at(const uint8_t *b)
{
	uint64_t v;
	memcpy(&v, b, sizeof v);
	return (void *)(uintptr_t)v;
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
	case MIGRATE_ID:
	case CREATE_ID:
	case DESTROY_ID:
	case QUERY_ROUTE:
	case INIT_QP_ATTR:
	case GET_EVENT:
	case QUERY:
	case JOIN_IP_MCAST:
	case JOIN_MCAST:
	case LEAVE_MCAST:
		break;
	default:
		return 0;
	}
	cmd->response = pointer_at(cmd->bytes + HEADER + (cmd->number == CREATE_ID ? 8 : 0));
	return cmd->response ? 0 : EFAULT;
}

static bool answer_locally(struct channel *c, int fd, const struct command *cmd)
{
	if (cmd->number == GET_EVENT)
		return prefetch_event(c, fd, cmd->response, cmd->room);
	return (cmd->number == QUERY || cmd->number == INIT_QP_ATTR) &&
	       prefetch_answer(c, cmd->number, u32_at(cmd->bytes + AT_ID), u32_at(cmd->bytes + AT_ARGUMENT), cmd->response, cmd->room);
}

/* One trip at a time, or the count of signals goes wrong. After a fork that takes a
 * record lock too, which a process gives up if it dies. */
struct lock_state {
	int cancellation;
	bool shared;
};

static void lock_record(int fd, short type)
{
	while (syscall(SYS_fcntl, fd, F_SETLKW, &(struct flock){.l_type = type}) < 0 && (errno == EINTR || errno == EDEADLK))
		continue;
}

static struct lock_state lock_channel(struct channel *c, int fd)
{
	/* A thread cancelled halfway would leave the lock held and the connection out of step. */
	struct lock_state t;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &t.cancellation);
	pthread_mutex_lock(&c->lock);
	t.shared = c->prefetch.forked;
	if (t.shared)
		lock_record(fd, F_WRLCK);
	if (prefetch_is_stuck(c))
		conn_resync(c, fd);
	return t;
}

static void unlock_channel(struct channel *c, int fd, struct lock_state t)
{
	/* Another thread has forked meanwhile, and the child did not wait for us. */
	if (!t.shared && c->prefetch.forked) {
		t.shared = true;
		lock_record(fd, F_WRLCK);
		conn_resync(c, fd);
	}
	if (t.shared)
		lock_record(fd, F_UNLCK);
	pthread_mutex_unlock(&c->lock);
	pthread_setcancelstate(t.cancellation, NULL);
}

static int ask_agent(struct channel *c, int fd, const struct command *cmd)
{
	struct reply r = {0};
	int error = conn_call(c, fd, cmd->from, cmd->bytes, cmd->size, &r);
	if (error == 0)
		error = r.error;
	if (error == 0 && cmd->response)
		memcpy(cmd->response, r.response.at, r.response.size < cmd->room ? r.response.size : cmd->room);
	/* A signal without an event must not keep the descriptor readable. */
	char signal_byte;
	if (r.refetch || (error == EAGAIN && recv(fd, &signal_byte, 1, MSG_PEEK | MSG_DONTWAIT) >= 0))
		conn_resync(c, fd);
	return error;
}

static int run(struct channel *c, int fd, const struct command *cmd)
{
	struct lock_state t = lock_channel(c, fd);
	int error = 0;
	/* The reply that another thread has just had may hold our answer. */
	if (!answer_locally(c, fd, cmd)) {
		/* These two count the events that the program has had, and remove the rest. */
		bool counts_events = cmd->number == DESTROY_ID || cmd->number == LEAVE_MCAST;
		prefetch_pause(c, counts_events);
		error = ask_agent(c, fd, cmd);
		prefetch_pause(c, -counts_events);
	}
	unlock_channel(c, fd, t);
	return error;
}

static void resync(struct channel *c, int fd)
{
	struct lock_state t = lock_channel(c, fd);
	conn_resync(c, fd);
	unlock_channel(c, fd, t);
}

/* An ID takes its events along, so its old channel gives back those that it has
 * prefetched, and may have none left afterwards. */
static int migrate(struct channel *c, int fd, struct command *cmd)
{
	int old_fd = (int)u32_at(cmd->bytes + AT_ARGUMENT);
	struct channel *old = channel_get(old_fd);
	if (!old)
		return EINVAL;
	cmd->from = old->token;
	prefetch_pause(old, 1);
	resync(old, old_fd);
	int error = run(c, fd, cmd);
	resync(old, old_fd);
	prefetch_pause(old, -1);
	channel_put(old);
	return error;
}

/* A signal wakes one sleeper, however many events it stands for, so each wakes the next. */
static void wake_next(struct channel *c, int fd)
{
	if (c->sleepers > 0 || c->prefetch.forked) {
		struct lock_state t = lock_channel(c, fd);
		prefetch_signal_again(c, fd);
		unlock_channel(c, fd, t);
	}
}

static int get_event(struct channel *c, int fd, const struct command *cmd)
{
	/* EAGAIN means that another thread took the event. */
	int error = EAGAIN;
	bool blocking = !(syscall(SYS_fcntl, fd, F_GETFL) & O_NONBLOCK);
	while (error == EAGAIN) {
		/* This waits, fails or is interrupted just as the kernel's device would. */
		char signal_byte;
		c->sleepers++;
		ssize_t signals = recv(fd, &signal_byte, 1, MSG_PEEK);
		c->sleepers--;
		if (signals < 0) {
			/* In the kernel a wait that has begun outlasts another thread's close. */
			if (errno == EBADF && blocking)
				pause();
			return errno;
		}
		error = answer_locally(c, fd, cmd) ? 0 : run(c, fd, cmd);
	}
	wake_next(c, fd);
	return error;
}

static int execute(struct channel *c, int fd, struct command *cmd)
{
	if (answer_locally(c, fd, cmd))
		return 0;
	switch (cmd->number) {
	case GET_EVENT:
		return get_event(c, fd, cmd);
	case MIGRATE_ID:
		return migrate(c, fd, cmd);
	default:
		return run(c, fd, cmd);
	}
}

ssize_t channel_write(struct channel *c, int fd, const void *buf, size_t size)
{
	struct command cmd;
	int before = errno;
	int error = parse(&cmd, buf, size);
	if (error == 0)
		error = execute(c, fd, &cmd);
	errno = error ? error : before;
	return error ? -1 : (ssize_t)size;
}
