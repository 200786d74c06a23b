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
#include "weak.h"

#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>
#include <time.h>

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
	_Atomic int fd;
	ino_t inode;
};

/* What the thread had before the library took a lock or a reference. */
struct guard {
	sigset_t signals;
	int cancellation;
};

/* Offsets count from the start of the command's 8-byte header. */
enum { MAX_COMMAND = 512, MAX_OPTION = 1024 };

/* Ports that the agent has reserved for more binds like one that it has run. */
struct reservation {
	/* That bind without its ID, and the ID's port space. */
	uint8_t command[MAX_COMMAND];
	uint16_t space;
	/* The first grant_size bytes are its grant, which has its port at two places. The ports that are left lie from next to end. */
	uint8_t grant[1280];
	size_t grant_size, port_at[2], next, end;
	/* By ports_clock. */
	int64_t until;
};

/* What a process's channels in one network namespace share. The lock in its memory
 * guards all that can change here and in those channels, but for the users. */
struct queue {
	struct queue *next;
	int users;
	uint64_t token, keeper_token;
	/* Only the first mapped_slots of its slots are there. */
	struct memory *memory;
	uint32_t mapped_slots;
	/* Until it is ready, the thread that made it is its only user, and its memory must not be touched. */
	bool ready;
	/* That of the thread which holds the lock. */
	const struct guard *guard;
	/* The agent sends events through sender, and leaves the kernel CM's file in keeper. */
	struct descriptor memfd, sender, keeper;
	/* This process's connection to the agent. Its fd is -1 while there is none. */
	struct descriptor conn;
	/* known means that an agent has taken its hello, and refused that one has since turned it away. */
	bool known;
	_Atomic bool refused;
	bool inherited;
	/* No agent can take descriptors from this process any more, so its event sockets hear any sender. */
	bool out_of_reach;
	/* The ID numbers that are left of a block, and the block's generation. */
	uint32_t next_number, numbers_left, numbers_generation;
	struct reservation reservation;
	/* The last reply or event. */
	uint8_t input[MAX_MESSAGE];
};

/* A hash table of what the agent has granted for each ID. bucket_count is zero, or a power of two. */
struct grants {
	struct grant **buckets;
	uint32_t bucket_count, count;
};

struct channel {
	int users;
	uint64_t token;
	/* That of the event socket. */
	ino_t inode;
	struct queue *queue;
	/* NULL until the agent has opened the channel. */
	struct slot *slot;
	struct grants grants;
	/* The thread that last asked for an event, or 0 if none has or it has stopped reading. */
	pthread_t reader;
};

struct command {
	/* Padded with zeros, to MAX_COMMAND at least. */
	uint8_t bytes[MAX_COMMAND + MAX_OPTION];
	size_t size, room;
	uint32_t number;
	void *response;
};

/* A bind of an ID that the library has made, and that nothing else has happened to. */
struct bind {
	const struct command *command;
	size_t id_at;
	uint16_t space;
};

struct call {
	enum call_kind kind;
	uint64_t argument;
	struct span command;
	/* While no agent is there to send it to, the queue may be unlocked, and signal handlers run. */
	bool may_yield;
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

/* next.c: the definition that follows ours, or NULL. */
void *next_definition(const char *name);

/* guard.c: it holds off signal handlers and cancellation. Every function below wants one, unless it says otherwise. */
void guard_enter(struct guard *g);
void guard_leave(const struct guard *g);
/* Handlers run during the sleep, so no lock may be held. */
void guard_sleep(const struct guard *g, struct timespec time);
/* In a long wait, this lets a signal that has no handler end or stop the process. */
void guard_take_default_signals(const struct guard *g);
enum { SIGNAL_CHECK_MS = 100 };

/* pool.c: memory, which starts as zeros. It is given back with the size that it was taken with. */
void *pool_take(size_t size);
void pool_give(void *memory, size_t size);
void pool_lock(void);
void pool_unlock(void);

/* table.c: which descriptors are channels, or the library's own. channel_get takes a reference. */
int channel_open(int flags, const struct guard *g, struct reason *why);
struct channel *channel_get(int fd, const struct guard *g);
void channel_put(struct channel *c, const struct guard *g);
void channel_alias(int old_fd, int new_fd, const struct guard *g);
void channel_forget(int fd, const struct guard *g);
void table_note_own(int fd);
bool table_is_own(int fd);
void table_vacate(int fd, const struct guard *g);
void table_leave_reach(const struct guard *g);
/* These need no guard, and may say yes wrongly. No descriptor above table_highest is of concern. */
bool channel_maybe(int fd);
bool table_maybe_own(int fd);
int table_highest(void);

/* socket.c: descriptors and their names. */
uint64_t random_word(void);
socklen_t event_socket_name(uint64_t token, struct sockaddr_un *name);
int open_event_socket(uint64_t token, int flags);
ino_t inode_of(int fd);
bool descriptor_open(struct descriptor *d, int (*make)(uint64_t token), uint64_t token);
bool descriptor_is_ours(const struct descriptor *d);
void descriptor_move(struct descriptor *d);
void descriptor_close(struct descriptor *d);

/* queue.c: a process's queues. The first four want the table locked. */
struct queue *queue_get(int event_socket);
bool queue_put(struct queue *q);
struct descriptor *queue_holding(int fd, struct queue **holder);
void queues_in_child(void);
int queue_start(struct queue *q, const struct guard *g, struct reason *why);
void queue_free(struct queue *q);
void queue_lock(struct queue *q, const struct guard *g);
void queue_unlock(struct queue *q);
int queue_open_channel(struct channel *c, int event_socket, const struct guard *g, struct reason *why);
void queue_close_channel(struct channel *c, const struct guard *g);
void queue_leave_reach(struct channel *c, int event_socket, const struct guard *g);

/* call.c: calls to the agent, with the queue locked. */
int await_agent(struct queue *q, bool may_yield, struct reason *why);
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
uint32_t grant_new_id(struct channel *c, const struct command *cmd, uint16_t space);
uint16_t grant_space_if_new(struct channel *c, uint32_t id);
bool grant_use(struct channel *c, uint32_t id, const struct command *cmd, uint32_t *reported);

/* ports.c: reserved ports, with the queue locked. */
int64_t ports_clock(void);
void ports_note(struct queue *q, const struct bind *bind, int64_t asked_at, struct span grant);
uint16_t ports_take(struct channel *c, const struct bind *bind);

/* event.c: the event socket. All want the queue locked, but for event_wait, which wants no guard either. */
int event_take(struct channel *c, int event_socket, void *response, size_t room);
void event_begin_destroy(struct channel *c, uint32_t id);
void event_end_destroy(struct channel *c);
uint32_t event_drop(struct channel *c, int event_socket, uint32_t id);
bool event_is_announced(const struct channel *c, uint32_t id);
void event_discard_withdrawn(struct channel *c, int event_socket);
int event_wait(int event_socket);

/* command.c: what write does on a channel. It needs no guard, and returns false if fd turns out not to be one. */
bool channel_write(int fd, const void *buf, size_t size, ssize_t *result);

#endif
