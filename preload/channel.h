/*
 * The preload library points librdmacm at the node's agent. It carries the
 * commands of rdma_user_cm.h over a socket and knows next to nothing of what
 * they mean; docs/pod-protocol.md has the framing.
 *
 * The program's descriptor is the channel's event socket: a datagram socket that the
 * agent keeps readable while events wait. It is not a connection, so it stays
 * the same across an agent restart, and poll, O_NONBLOCK and signals work on it
 * as they do on the kernel's device.
 */
#ifndef RDMA_CM_PRELOAD_CHANNEL_H
#define RDMA_CM_PRELOAD_CHANNEL_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>

enum { MAX_FRAME = 2048, MAX_REPLY = 16384, EVENT_SIZE = 336, MAX_PREFETCHED = 32 };

static inline size_t u16_at(const uint8_t *b) { return (size_t)b[0] | (size_t)b[1] << 8; }
static inline uint32_t u32_at(const uint8_t *b) { return (uint32_t)(u16_at(b) | u16_at(b + 2) << 16); }

/* What the agent has sent before the program asked. The lock is never held across a wait. */
struct prefetch {
	pthread_mutex_t lock;
	/* A tree of each ID's prefetched answers. */
	void *answers;
	/* Prefetched events, in a circle. The event socket holds a signal of ours while there are any. */
	uint32_t taken, count;
	/* While paused, events are neither prefetched nor passed on. A fork pauses for good. */
	int pauses;
	_Atomic bool forked;
	uint8_t events[MAX_PREFETCHED][EVENT_SIZE];
};

struct keeper {
	uint64_t token;
	int fd, users;
	ino_t inode;
	pid_t process;
};

struct channel {
	/* Held across a trip to the agent. */
	pthread_mutex_t lock;
	uint64_t token;
	/* The event socket's inode, which tells it from whatever reuses its descriptor. */
	ino_t inode;
	int users;
	struct keeper *keeper;
	/* The threads that wait in the event socket. One that was cancelled stays counted, which is harmless. */
	_Atomic int sleepers;
	/* This process's connection to the agent, or -1. */
	_Atomic int conn;
	uint32_t process_number, seq;
	bool known;
	struct prefetch prefetch;
	/* The last reply, and room for an empty frame on either side. */
	uint8_t input[6 + MAX_REPLY];
};

struct span {
	const uint8_t *at;
	size_t size;
};

/* Its spans are valid until the channel's next trip. */
struct reply {
	int error;
	uint8_t epoch;
	bool remove_signal, refetch;
	uint32_t changed;
	struct span response, events, answers;
};

/* table.c: which descriptors are channels. channel_get takes a reference. */
int channel_open(int flags, char *why, size_t why_size);
struct channel *channel_get(int fd);
void channel_put(struct channel *c);
bool channel_maybe(int fd);
void channel_alias(int old_fd, int new_fd);
void channel_forget(int fd);
socklen_t event_socket_name(uint64_t token, struct sockaddr_un *name);
int open_event_socket(uint64_t token, int flags);
ino_t inode_of(int fd);

/* keeper.c, with the table locked. keeper_put returns a descriptor to close, or -1. */
struct keeper *keeper_get(void);
int keeper_put(struct keeper *k);

/* conn.c: talking to the agent, with the channel locked. Errors are errno values. */
uint64_t random_word(void);
int conn_open(struct channel *c, int event_socket, char *why, size_t why_size);
void conn_close(struct channel *c);
int conn_call(struct channel *c, int event_socket, uint64_t from, const void *command, size_t size, struct reply *r);
int conn_resync(struct channel *c, int event_socket);

/* prefetch.c: answering without the agent. */
bool prefetch_event(struct channel *c, int event_socket, void *response, size_t room);
bool prefetch_answer(struct channel *c, uint32_t command, uint32_t id, uint32_t argument, void *response, size_t room);
bool prefetch_wanted(struct channel *c, uint32_t *taken);
void prefetch_store(struct channel *c, int event_socket, const struct reply *r);
void prefetch_signal_again(struct channel *c, int event_socket);
bool prefetch_is_stuck(struct channel *c);
void prefetch_pause(struct channel *c, int by);
void prefetch_forget_answers(struct channel *c);
void prefetch_forget(struct channel *c);
void prefetch_before_fork(struct channel *c);
void prefetch_in_child(struct channel *c);

/* command.c: what write does on a channel. */
ssize_t channel_write(struct channel *c, int fd, const void *buf, size_t size);

#endif
