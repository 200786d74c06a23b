/* Events and answers that the agent sent before the program asked, which spares a trip. */
#include "channel.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The fields after this much of an event came later, and are optional. */
enum { LEAST_EVENT = 324 };

/* These make the system calls themselves, as libc's are cancellation points. */
static long receive_now(int fd, int flags)
{
	char byte;
	return syscall(SYS_recvfrom, fd, &byte, 1, MSG_DONTWAIT | flags, NULL, NULL);
}

static void send_signal(const struct channel *c, int event_socket)
{
	struct sockaddr_un name;
	socklen_t size = event_socket_name(c->token, &name);
	syscall(SYS_sendto, event_socket, "", 1, MSG_DONTWAIT, &name, size);
}

static bool is_paused(const struct prefetch *a) { return a->pauses > 0 || a->forked; }

bool prefetch_event(struct channel *c, int event_socket, void *response, size_t room)
{
	struct prefetch *a = &c->prefetch;
	pthread_mutex_lock(&a->lock);
	bool have = a->count > 0 && !is_paused(a) && room >= LEAST_EVENT;
	if (have) {
		memcpy(response, a->events[a->taken % MAX_PREFETCHED], room < EVENT_SIZE ? room : EVENT_SIZE);
		a->taken++;
		a->count--;
		if (a->count == 0)
			receive_now(event_socket, 0);
	}
	pthread_mutex_unlock(&a->lock);
	return have;
}

/* An ID's answers are kept as they came: the ID, a length, and for each a
 * command, an argument, a length and the response. */
static int by_id(const void *a, const void *b) { return (u32_at(a) > u32_at(b)) - (u32_at(a) < u32_at(b)); }

static uint8_t *answers_of(struct prefetch *a, uint32_t id)
{
	uint8_t **node = tfind(&id, &a->answers, by_id);
	return node ? *node : NULL;
}

static void forget_id(struct prefetch *a, uint32_t id)
{
	uint8_t *answers = answers_of(a, id);
	if (answers) {
		tdelete(answers, &a->answers, by_id);
		free(answers);
	}
}

static struct span find_answer(const uint8_t *answers, uint32_t command, uint32_t argument)
{
	size_t end = answers ? 8 + (size_t)u32_at(answers + 4) : 0;
	for (size_t at = 8; at + 12 <= end;) {
		const uint8_t *entry = answers + at;
		at += 12 + (size_t)u32_at(entry + 8);
		if (at <= end && u32_at(entry) == command && u32_at(entry + 4) == argument)
			return (struct span){entry + 12, u32_at(entry + 8)};
	}
	return (struct span){0};
}

bool prefetch_answer(struct channel *c, uint32_t command, uint32_t id, uint32_t argument, void *response, size_t room)
{
	struct prefetch *a = &c->prefetch;
	pthread_mutex_lock(&a->lock);
	struct span answer = find_answer(answers_of(a, id), command, argument);
	/* Anything on the connection, its end too, may say that the answer is outdated. */
	bool have = answer.at && answer.size <= room && receive_now(c->conn, MSG_PEEK) < 0 && errno == EAGAIN;
	if (have)
		memcpy(response, answer.at, answer.size);
	pthread_mutex_unlock(&a->lock);
	return have;
}

/* Without memory for an answer, the agent is asked. */
static void keep_answers(struct prefetch *a, struct span s)
{
	while (s.size >= 8 && s.size - 8 >= u32_at(s.at + 4)) {
		size_t size = 8 + (size_t)u32_at(s.at + 4);
		forget_id(a, u32_at(s.at));
		uint8_t *answers = malloc(size);
		if (answers && !tsearch(memcpy(answers, s.at, size), &a->answers, by_id))
			free(answers);
		s = (struct span){s.at + size, s.size - size};
	}
}

void prefetch_store(struct channel *c, int event_socket, const struct reply *r)
{
	struct prefetch *a = &c->prefetch;
	pthread_mutex_lock(&a->lock);
	forget_id(a, r->changed);
	keep_answers(a, r->answers);
	bool first = a->count == 0 && r->events.size > 0;
	for (size_t at = 0; at + EVENT_SIZE <= r->events.size && a->count < MAX_PREFETCHED; at += EVENT_SIZE) {
		memcpy(a->events[(a->taken + a->count) % MAX_PREFETCHED], r->events.at + at, EVENT_SIZE);
		a->count++;
	}
	/* The signal that the agent no longer needs can serve as ours. */
	if (first && !r->remove_signal)
		send_signal(c, event_socket);
	else if (r->remove_signal && !first)
		receive_now(event_socket, 0);
	pthread_mutex_unlock(&a->lock);
}

/* The count of signals stays the same. Call it with the channel locked, when nobody else takes one out. */
void prefetch_signal_again(struct channel *c, int event_socket)
{
	pthread_mutex_lock(&c->prefetch.lock);
	if (receive_now(event_socket, MSG_PEEK) >= 0) {
		send_signal(c, event_socket);
		receive_now(event_socket, 0);
	}
	pthread_mutex_unlock(&c->prefetch.lock);
}

bool prefetch_wanted(struct channel *c, uint32_t *taken)
{
	pthread_mutex_lock(&c->prefetch.lock);
	bool wanted = !is_paused(&c->prefetch);
	*taken = c->prefetch.taken;
	pthread_mutex_unlock(&c->prefetch.lock);
	return wanted;
}

/* Events that cannot be passed on must go back to the agent. */
bool prefetch_is_stuck(struct channel *c)
{
	pthread_mutex_lock(&c->prefetch.lock);
	bool stuck = c->prefetch.count > 0 && is_paused(&c->prefetch);
	pthread_mutex_unlock(&c->prefetch.lock);
	return stuck;
}

void prefetch_pause(struct channel *c, int by)
{
	pthread_mutex_lock(&c->prefetch.lock);
	c->prefetch.pauses += by;
	pthread_mutex_unlock(&c->prefetch.lock);
}

void prefetch_forget_answers(struct channel *c)
{
	pthread_mutex_lock(&c->prefetch.lock);
	tdestroy(c->prefetch.answers, free);
	c->prefetch.answers = NULL;
	pthread_mutex_unlock(&c->prefetch.lock);
}

void prefetch_forget(struct channel *c)
{
	prefetch_forget_answers(c);
	pthread_mutex_lock(&c->prefetch.lock);
	c->prefetch.count = 0;
	pthread_mutex_unlock(&c->prefetch.lock);
}

/* Two processes cannot share prefetched events, so from now on each asks the agent for its events. */
void prefetch_before_fork(struct channel *c)
{
	pthread_mutex_lock(&c->prefetch.lock);
	c->prefetch.forked = true;
	pthread_mutex_unlock(&c->prefetch.lock);
}

/* Another thread may have been halfway through the tree, so it is let go, not freed. */
void prefetch_in_child(struct channel *c)
{
	pthread_mutex_init(&c->prefetch.lock, NULL);
	c->prefetch.answers = NULL;
	c->prefetch.count = 0;
}
