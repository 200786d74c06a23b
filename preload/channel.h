/*
 * The preload library points librdmacm at the node's agent. It carries the
 * commands of rdma_user_cm.h over a socket and knows next to nothing of what
 * they mean; docs/pod-protocol.md has the framing.
 *
 * The program's descriptor is the channel's beacon: a datagram socket that the
 * agent keeps readable while events wait. It is not a connection, so it stays
 * the same across an agent restart, and poll, O_NONBLOCK and signals work on it
 * as they do on the kernel's device.
 */
#ifndef RDMA_CM_PRELOAD_CHANNEL_H
#define RDMA_CM_PRELOAD_CHANNEL_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { MAX_FRAME = 2048 };

struct channel {
	pthread_mutex_t lock;
	uint64_t token;
	/* The beacon's inode, which tells it from whatever reuses its descriptor. */
	ino_t inode;
	int users;
	/* This process's connection to the agent, or -1. */
	int line;
	uint32_t line_number, seq;
	bool known;
	/* Answers that came with the last event, and when, in milliseconds. */
	uint8_t foreseen[MAX_FRAME];
	size_t foreseen_size;
	int64_t foreseen_at;
};

/* table.c: which descriptors are channels. channel_get takes a reference. */
int channel_open(int flags, char *why, size_t why_size);
struct channel *channel_get(int fd);
void channel_put(struct channel *c);
bool channel_maybe(int fd);
void channel_alias(int old_fd, int new_fd);
void channel_forget(int fd);

/* line.c: talking to the agent, with the channel locked. Errors are errno values. */
struct reply {
	int error;
	const uint8_t *response;
	size_t response_size;
	uint8_t frame[2 + MAX_FRAME];
};
uint64_t random_word(void);
int line_connect(struct channel *c, char *why, size_t why_size);
void line_close(struct channel *c);
int line_call(struct channel *c, int beacon, uint64_t from, const void *command, size_t size, struct reply *r);
int line_resync(struct channel *c, int beacon);

/* command.c: what write does on a channel. */
ssize_t channel_write(struct channel *c, int fd, const void *buf, size_t size);

#endif
