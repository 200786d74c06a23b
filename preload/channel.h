/*
 * The preload library points librdmacm at the node's agent. It carries the commands
 * of rdma_user_cm.h, and knows next to nothing of what they mean: the agent tells it
 * which it may queue without waiting.
 *
 * The program's descriptor is the channel's event socket, where each event is a
 * datagram. It is not a connection to the agent, so it stays the same across a
 * restart, and poll, O_NONBLOCK and signals work on it as on the kernel's device.
 *
 * Errors are errno values, except where a function stands in for one of libc's.
 */
#ifndef RDMA_CM_PRELOAD_CHANNEL_H
#define RDMA_CM_PRELOAD_CHANNEL_H

#include "protocol.h"

#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>

static inline size_t u16_at(const uint8_t *b) { return (size_t)b[0] | (size_t)b[1] << 8; }
static inline uint32_t u32_at(const uint8_t *b) { return (uint32_t)(u16_at(b) | u16_at(b + 2) << 16); }
/* Counters wrap around. */
static inline bool reached(uint32_t count, uint32_t value) { return (int32_t)(count - value) >= 0; }

struct span {
	const uint8_t *at;
	size_t size;
};

/* The inode tells a descriptor from whatever reuses its number. */
struct descriptor {
	int fd;
	ino_t inode;
};

/* What a process's channels in one network namespace share. The lock in its memory
 * guards all that can change here and in those channels, but for the users. */
struct queue {
	struct queue *next;
	int users;
	uint64_t token, keeper_token;
	struct memory *memory;
	/* The agent sends events through sender, and leaves the kernel CM's file in keeper. */
	struct descriptor memfd, sender, keeper;
	/* This process's connection to the agent. Its fd is -1 while there is none. */
	struct descriptor conn;
	/* known means that an agent has taken its hello, and refused that one has since turned it away. */
	bool known;
	_Atomic bool refused;
	bool inherited;
	/* The ID numbers that are left of a block, and the block's generation. */
	uint32_t next_number, numbers_left, numbers_generation;
	/* The last reply or event. */
	uint8_t input[MAX_MESSAGE];
};

struct channel {
	int users;
	uint64_t token;
	/* That of the event socket. */
	ino_t inode;
	struct queue *queue;
	/* NULL until the agent has opened the channel. */
	struct slot *slot;
	/* A tree of what the agent has granted for each ID. */
	void *grants;
	/* The thread that last asked for an event, or 0 if none has or it has stopped reading. */
	pthread_t reader;
};

/* Offsets count from the start of the command's 8-byte header. */
enum { MAX_COMMAND = 512, MAX_OPTION = 1024 };
struct command {
	/* Padded with zeros, to MAX_COMMAND at least. */
	uint8_t bytes[MAX_COMMAND + MAX_OPTION];
	size_t size, room;
	uint32_t number;
	void *response;
};

struct call {
	enum call_kind kind;
	uint64_t argument;
	struct span command;
};

/* Its spans are valid until the queue is unlocked. */
struct reply {
	int error;
	struct span response, grant;
};

/* Why a channel cannot be opened, as a sentence for the user. */
struct reason {
	char text[256];
};

/* table.c: which descriptors are channels. channel_get takes a reference. */
int channel_open(int flags, struct reason *why);
struct channel *channel_get(int fd);
void channel_put(struct channel *c);
bool channel_maybe(int fd);
void channel_alias(int old_fd, int new_fd);
void channel_forget(int fd);

/* socket.c: descriptors and their names. */
uint64_t random_word(void);
socklen_t event_socket_name(uint64_t token, struct sockaddr_un *name);
int open_event_socket(uint64_t token, int flags);
ino_t inode_of(int fd);
struct descriptor describe(int fd);
void close_if_ours(struct descriptor *d);

/* queue.c: a process's queues. The first three want the table locked. */
struct queue *queue_get(int event_socket);
bool queue_put(struct queue *q);
void queues_in_child(void);
void queue_free(struct queue *q);
void queue_lock(struct queue *q);
void queue_unlock(struct queue *q);
int queue_open_channel(struct channel *c, int event_socket, struct reason *why);
void queue_close_channel(struct channel *c);

/* call.c: calls to the agent, with the queue locked. */
bool call_has_room(const struct queue *q, const struct call *call);
int call_enqueue(struct channel *c, const struct call *call);
int call_and_wait(struct channel *c, const struct call *call, struct reply *r, struct reason *why);
int wake_if_asleep(struct queue *q);
int wake(struct queue *q);

/* grant.c: what the agent has allowed, with the queue locked. */
void grant_store(struct channel *c, struct span grant);
void grant_forget(struct channel *c, uint32_t id);
void grant_forget_all(struct channel *c);
bool grant_answer(struct channel *c, uint32_t id, uint32_t argument, const struct command *cmd);
uint32_t grant_new_id(struct channel *c, const struct command *cmd);
bool grant_use(struct channel *c, uint32_t id, const struct command *cmd, uint32_t *reported);

/* event.c: the event socket. All but event_wait want the queue locked. */
int event_take(struct channel *c, int event_socket, void *response, size_t room);
void event_leave_to_reader(struct channel *c, uint32_t id);
uint32_t event_drop(struct channel *c, int event_socket, uint32_t id);
bool event_is_announced(const struct channel *c, uint32_t id);
void event_discard_withdrawn(struct channel *c, int event_socket);
int event_wait(int event_socket);

/* command.c: what write does on a channel. It returns false if fd turns out not to be one. */
bool channel_write(int fd, const void *buf, size_t size, ssize_t *result);

/* A cancelled thread must leave no lock held and no reference behind. */
static inline int defer_cancellation(void)
{
	int state;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	return state;
}

static inline void allow_cancellation(int state) { pthread_setcancelstate(state, NULL); }

/* Before glibc 2.34 these are in libpthread, which only a program with librdmacm must have. */
#pragma weak pthread_testcancel
#pragma weak pthread_mutexattr_init
#pragma weak pthread_mutexattr_setpshared
#pragma weak pthread_mutexattr_setrobust
#pragma weak pthread_mutex_consistent

#endif
