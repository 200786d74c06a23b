/* What write does on a channel. The agent cannot follow the program's pointers, and the
 * library keeps a grant for each ID. So this file knows where commands have those, and no more. */
#include "channel.h"

#include <errno.h>
#include <unistd.h>

/* From rdma_user_cm.h. */
enum {
	CREATE_ID = 0,
	DESTROY_ID = 1,
	BIND_IP = 2,
	RESOLVE_IP = 3,
	RESOLVE_ROUTE = 4,
	QUERY_ROUTE = 5,
	CONNECT = 6,
	ACCEPT = 8,
	DISCONNECT = 10,
	INIT_QP_ATTR = 11,
	GET_EVENT = 12,
	SET_OPTION = 14,
	JOIN_IP_MCAST = 16,
	LEAVE_MCAST = 17,
	MIGRATE_ID = 18,
	QUERY = 19,
	BIND = 20,
	RESOLVE_ADDR = 21,
	JOIN_MCAST = 22,

	HEADER = 8,
	AT_ARGUMENT = 20,
	AT_SPACE = 24,
	AT_OPTION_SIZE = 28,
	AT_BIND_ID = 8,
	AT_BIND_IP_ID = 44,
	/* The fields after this much of an event came later, and are optional. */
	LEAST_EVENT = 324,
};

/* It is 0, which no ID is, for a command that no grant can be for. */
static uint32_t id_of(const struct command *cmd)
{
	static const uint16_t offsets[] = {[DESTROY_ID] = 16, [RESOLVE_IP] = 64,   [RESOLVE_ROUTE] = 8, [CONNECT] = 280,
					   [ACCEPT] = 288,    [DISCONNECT] = 8,    [INIT_QP_ATTR] = 16, [SET_OPTION] = 16,
					   [MIGRATE_ID] = 16, [QUERY] = 16,        [RESOLVE_ADDR] = 8};
	size_t at = cmd->number < sizeof offsets / sizeof *offsets ? offsets[cmd->number] : 0;
	return at ? u32_at(cmd->bytes + at) : 0;
}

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
	if (cmd->size > size || cmd->size > MAX_COMMAND)
		return EINVAL;
	memset(cmd->bytes, 0, MAX_COMMAND);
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
	if (cmd->number == GET_EVENT && cmd->room < LEAST_EVENT)
		return ENOSPC;
	return cmd->response ? 0 : EFAULT;
}

/* bind is NULL unless the command is one that ports may be reserved for. */
static int ask_agent(struct channel *c, int fd, const struct command *cmd, uint64_t argument, const struct bind *bind)
{
	struct reply r;
	int64_t asked_at = bind ? ports_clock() : 0;
	/* A migration may hold a second queue's lock. */
	struct call call = {CALL_RUN, argument, {cmd->bytes, cmd->size}, .may_yield = cmd->number != MIGRATE_ID};
	int error = call_and_wait(c, &call, &r, NULL);
	if (error != 0)
		return error;
	if (r.error == 0 && cmd->response)
		memcpy(cmd->response, r.response.at, r.response.size < cmd->room ? r.response.size : cmd->room);
	if (cmd->number == DESTROY_ID)
		grant_forget(c, id_of(cmd));
	grant_store(c, r.grant);
	if (bind)
		ports_note(c->queue, bind, asked_at, r.grant);
	event_discard_withdrawn(c, fd);
	return r.error;
}

/* No event of the ID may be left when the program goes on. The agent sends none once it
 * can see the command, and must withdraw one that it has announced before. */
static int finish_destroy(struct channel *c, int fd, uint32_t id)
{
	grant_forget(c, id);
	if (!event_is_announced(c, id))
		return 0;
	struct reply r;
	int error = call_and_wait(c, &(struct call){.kind = CALL_SYNC}, &r, NULL);
	event_discard_withdrawn(c, fd);
	return error;
}

/* It returns false if the agent must be asked. */
static bool enqueue(struct channel *c, int fd, const struct command *cmd, int *error)
{
	struct call call = {.kind = CALL_RUN, .command = {cmd->bytes, cmd->size}};
	/* CREATE_ID answers with the ID, and DESTROY_ID with the count of its events. */
	uint32_t response = 0;
	if (!call_has_room(c->queue, &call))
		return false;
	if (cmd->number == CREATE_ID) {
		response = grant_new_id(c, cmd, (uint16_t)u16_at(cmd->bytes + AT_SPACE));
		call.argument = response;
		if (response == 0)
			return false;
	} else if (!grant_use(c, id_of(cmd), cmd, &response)) {
		return false;
	}
	*error = call_enqueue(c, &call);
	if (*error == 0 && cmd->number == DESTROY_ID)
		*error = finish_destroy(c, fd, id_of(cmd));
	if (*error == 0 && cmd->response)
		memcpy(cmd->response, &response, sizeof response);
	return true;
}

static int submit(struct channel *c, int fd, const struct command *cmd)
{
	int error;
	if (enqueue(c, fd, cmd, &error))
		return error;
	return ask_agent(c, fd, cmd, 0, NULL);
}

static int bind_id(struct channel *c, int fd, const struct command *cmd)
{
	struct bind bind = {.command = cmd, .id_at = cmd->number == BIND ? AT_BIND_ID : AT_BIND_IP_ID};
	bind.space = grant_space_if_new(c, u32_at(cmd->bytes + bind.id_at));
	if (bind.space == 0)
		return ask_agent(c, fd, cmd, 0, NULL);
	struct call call = {.kind = CALL_RUN, .command = {cmd->bytes, cmd->size}};
	if (call_has_room(c->queue, &call))
		call.argument = ports_take(c, &bind);
	if (call.argument != 0)
		return call_enqueue(c, &call);
	return ask_agent(c, fd, cmd, TAKES_RESERVATION, &bind);
}

/* Taking the ID's events saves a wait for the agent to withdraw them. The program has
 * not seen them, so they are left out of the count of those reported. */
static int destroy(struct channel *c, int fd, const struct command *cmd)
{
	event_begin_destroy(c, id_of(cmd));
	uint32_t dropped = event_drop(c, fd, id_of(cmd));
	int error = submit(c, fd, cmd);
	event_end_destroy(c);
	if (error == 0) {
		uint32_t reported = u32_at(cmd->response) - dropped;
		memcpy(cmd->response, &reported, sizeof reported);
	}
	return error;
}

static int run(struct channel *c, int fd, const struct command *cmd)
{
	/* The agent has closed the channel. */
	if (c->slot->token != c->token)
		return ENODEV;
	if (cmd->number == GET_EVENT) {
		c->reader = pthread_self();
		return event_take(c, fd, cmd->response, cmd->room);
	}
	if (cmd->response && grant_answer(c, id_of(cmd), u32_at(cmd->bytes + AT_ARGUMENT), cmd))
		return 0;
	if (cmd->number == DESTROY_ID && cmd->room >= sizeof(uint32_t))
		return destroy(c, fd, cmd);
	if (cmd->number == BIND || cmd->number == BIND_IP)
		return bind_id(c, fd, cmd);
	return submit(c, fd, cmd);
}

/* An ID takes its events along, so the program must take none from its old channel meanwhile. */
static int migrate(struct channel *c, int fd, const struct command *cmd, const struct guard *g)
{
	int old_fd = (int)u32_at(cmd->bytes + AT_ARGUMENT);
	struct channel *old = channel_get(old_fd, g);
	if (!old)
		return EINVAL;
	struct queue *first = c->queue->token < old->queue->token ? c->queue : old->queue;
	struct queue *second = first == c->queue ? old->queue : c->queue;
	queue_lock(first, g);
	if (second != first)
		queue_lock(second, g);
	grant_forget(old, id_of(cmd));
	int error = ask_agent(c, fd, cmd, old->token, NULL);
	event_discard_withdrawn(old, old_fd);
	if (second != first)
		queue_unlock(second);
	queue_unlock(first);
	channel_put(old, g);
	return error;
}

static int run_locked(struct channel *c, int fd, const struct command *cmd, const struct guard *g)
{
	if (cmd->number == MIGRATE_ID)
		return migrate(c, fd, cmd, g);
	queue_lock(c->queue, g);
	int error = run(c, fd, cmd);
	queue_unlock(c->queue);
	return error;
}

enum { NOT_A_CHANNEL = -1 };

/* It does not wait for an event, and has no cancellation point. */
static int try_write(int fd, const void *buf, size_t size)
{
	struct guard g;
	guard_enter(&g);
	struct channel *c = channel_get(fd, &g);
	int error = NOT_A_CHANNEL;
	if (c) {
		struct command cmd;
		error = parse(&cmd, buf, size);
		if (error == 0)
			error = run_locked(c, fd, &cmd, &g);
		channel_put(c, &g);
	}
	guard_leave(&g);
	return error;
}

/* EAGAIN from try_write then means that another thread has taken the event. */
static int await_event(int fd, const void *buf, size_t size)
{
	int error = EAGAIN;
	while (error == EAGAIN) {
		error = event_wait(fd);
		if (error == EAGAIN)
			return error;
		if (error == 0)
			error = try_write(fd, buf, size);
	}
	if (error != EBADF && error != NOT_A_CHANNEL)
		return error;
	/* In the kernel a wait that has begun outlasts another thread's close. */
	pause();
	return EINTR;
}

bool channel_write(int fd, const void *buf, size_t size, ssize_t *result)
{
	int before = errno;
	pthread_testcancel();
	int error = try_write(fd, buf, size);
	if (error == EAGAIN && u32_at(buf) == GET_EVENT)
		error = await_event(fd, buf, size);
	errno = error > 0 ? error : before;
	*result = error ? -1 : (ssize_t)size;
	return error != NOT_A_CHANNEL;
}
