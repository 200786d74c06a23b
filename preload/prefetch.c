/* Events and answers that came ahead of their asking, and spare a trip to the agent. */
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

static void ring(const struct channel *c, int beacon)
{
	struct sockaddr_un name;
	socklen_t size = beacon_name(c->token, &name);
	syscall(SYS_sendto, beacon, "", 1, MSG_DONTWAIT, &name, size);
}

static bool is_paused(const struct ahead *a) { return a->pauses > 0 || a->forked; }

bool ahead_event(struct channel *c, int beacon, void *response, size_t room)
{
	struct ahead *a = &c->ahead;
	pthread_mutex_lock(&a->lock);
	bool have = a->count > 0 && !is_paused(a) && room >= LEAST_EVENT;
	if (have) {
		memcpy(response, a->events[a->taken++ % MAX_LENT], room < EVENT_SIZE ? room : EVENT_SIZE);
		if (--a->count == 0)
			receive_now(beacon, 0);
	}
	pthread_mutex_unlock(&a->lock);
	return have;
}

/* An ID's answers are kept as they came: the ID, a length, and for each a
 * command, an argument, a length and the response. */
static int by_id(const void *a, const void *b) { return (u32_at(a) > u32_at(b)) - (u32_at(a) < u32_at(b)); }

static uint8_t *answers_of(struct ahead *a, uint32_t id)
{
	uint8_t **node = tfind(&id, &a->answers, by_id);
	return node ? *node : NULL;
}

static void forget_id(struct ahead *a, uint32_t id)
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

bool ahead_answer(struct channel *c, uint32_t command, uint32_t id, uint32_t argument, void *response, size_t room)
{
	struct ahead *a = &c->ahead;
	pthread_mutex_lock(&a->lock);
	struct span answer = find_answer(answers_of(a, id), command, argument);
	/* Anything on the line, its end too, may say that the answer is outdated. */
	bool have = answer.at && answer.size <= room && receive_now(c->line, MSG_PEEK) < 0 && errno == EAGAIN;
	if (have)
		memcpy(response, answer.at, answer.size);
	pthread_mutex_unlock(&a->lock);
	return have;
}

/* Without memory for an answer, the agent is asked. */
static void keep_answers(struct ahead *a, struct span s)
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

void ahead_store(struct channel *c, int beacon, const struct reply *r)
{
	struct ahead *a = &c->ahead;
	pthread_mutex_lock(&a->lock);
	forget_id(a, r->changed);
	keep_answers(a, r->foreseen);
	bool first = a->count == 0 && r->lent.size > 0;
	for (size_t at = 0; at + EVENT_SIZE <= r->lent.size && a->count < MAX_LENT; at += EVENT_SIZE)
		memcpy(a->events[(a->taken + a->count++) % MAX_LENT], r->lent.at + at, EVENT_SIZE);
	/* The ring that the agent no longer needs can serve as ours. */
	if (first && !r->take_back)
		ring(c, beacon);
	else if (r->take_back && !first)
		receive_now(beacon, 0);
	pthread_mutex_unlock(&a->lock);
}

/* The count of rings stays the same. Call it in a turn, when nobody else takes one out. */
void ahead_ring_again(struct channel *c, int beacon)
{
	pthread_mutex_lock(&c->ahead.lock);
	if (receive_now(beacon, MSG_PEEK) >= 0) {
		ring(c, beacon);
		receive_now(beacon, 0);
	}
	pthread_mutex_unlock(&c->ahead.lock);
}

bool ahead_wanted(struct channel *c, uint32_t *taken)
{
	pthread_mutex_lock(&c->ahead.lock);
	bool wanted = !is_paused(&c->ahead);
	*taken = c->ahead.taken;
	pthread_mutex_unlock(&c->ahead.lock);
	return wanted;
}

/* Events that cannot be passed on must go back to the agent. */
bool ahead_is_stuck(struct channel *c)
{
	pthread_mutex_lock(&c->ahead.lock);
	bool stuck = c->ahead.count > 0 && is_paused(&c->ahead);
	pthread_mutex_unlock(&c->ahead.lock);
	return stuck;
}

void ahead_pause(struct channel *c, int by)
{
	pthread_mutex_lock(&c->ahead.lock);
	c->ahead.pauses += by;
	pthread_mutex_unlock(&c->ahead.lock);
}

void ahead_forget_answers(struct channel *c)
{
	pthread_mutex_lock(&c->ahead.lock);
	tdestroy(c->ahead.answers, free);
	c->ahead.answers = NULL;
	pthread_mutex_unlock(&c->ahead.lock);
}

void ahead_forget(struct channel *c)
{
	ahead_forget_answers(c);
	pthread_mutex_lock(&c->ahead.lock);
	c->ahead.count = 0;
	pthread_mutex_unlock(&c->ahead.lock);
}

/* Two processes cannot share a loan, so from now on each asks the agent for its events. */
void ahead_before_fork(struct channel *c)
{
	pthread_mutex_lock(&c->ahead.lock);
	c->ahead.forked = true;
	pthread_mutex_unlock(&c->ahead.lock);
}

/* Another thread may have been halfway through the tree, so it is let go, not freed. */
void ahead_in_child(struct channel *c)
{
	pthread_mutex_init(&c->ahead.lock, NULL);
	c->ahead.answers = NULL;
	c->ahead.count = 0;
}
