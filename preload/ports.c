/* Binds to port 0, without waiting. In a burst of them the agent reserves ports, and adds those to the grant
 * of one bind. The same command on another new ID is then queued with the next port, and gets a copy of that grant. */
#include "channel.h"

/* The agent holds the ports for longer. A bind that comes later is no part of the burst, and may be a server's. */
enum { RESERVED_NS = 100000000 };

/* An answer's command, argument and length. The reservation is the last answer, and starts with the places of the port. */
enum { ANSWER_HEADER = 12, PLACES = 2, RESERVATION = 20 /* the number of BIND */ };

int64_t ports_clock(void)
{
	struct timespec now = {0};
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* Binds are the same if they differ only in their ID. */
static void copy_without_id(uint8_t *to, const struct command *bind, size_t id_at)
{
	memcpy(to, bind->bytes, MAX_COMMAND);
	memset(to + id_at, 0, sizeof(uint32_t));
}

/* It returns where the reservation's answer is, or the grant's size if there is none. */
static size_t find_reservation(struct span grant, size_t answers_at)
{
	size_t at = answers_at;
	while (at + ANSWER_HEADER <= grant.size && u32_at(grant.at + at) != RESERVATION)
		at += ANSWER_HEADER + u32_at(grant.at + at + 8);
	return at + ANSWER_HEADER + 2 * PLACES <= grant.size ? at : grant.size;
}

/* It takes the grant that a bind's reply has brought. asked_at is from before the call. */
void ports_note(struct queue *q, const struct bind *bind, int64_t asked_at, struct span grant)
{
	struct reservation *r = &q->reservation;
	struct grant_header header;
	if (grant.size < sizeof header || grant.size > sizeof r->grant)
		return;
	memcpy(&header, grant.at, sizeof header);
	size_t answers_at = sizeof header + header.rules_size;
	size_t at = find_reservation(grant, answers_at);
	if (at == grant.size)
		return;
	const uint8_t *places = grant.at + at + ANSWER_HEADER;
	for (int i = 0; i < PLACES; i++)
		if (answers_at + u16_at(places + 2 * i) + 2 > at)
			return;
	for (int i = 0; i < PLACES; i++)
		r->port_at[i] = answers_at + u16_at(places + 2 * i);
	copy_without_id(r->command, bind->command, bind->id_at);
	memcpy(r->grant, grant.at, grant.size);
	r->grant_size = at;
	r->next = at + ANSWER_HEADER + 2 * PLACES;
	r->end = grant.size;
	r->space = bind->space;
	r->until = asked_at + RESERVED_NS;
}

/* It returns the port for a bind that is queued next, or 0 if that may not be. */
uint16_t ports_take(struct channel *c, const struct bind *bind)
{
	struct reservation *r = &c->queue->reservation;
	if (r->next + 2 > r->end || r->space != bind->space || ports_clock() >= r->until)
		return 0;
	struct grant_header header;
	memcpy(&header, r->grant, sizeof header);
	uint8_t command[MAX_COMMAND];
	copy_without_id(command, bind->command, bind->id_at);
	if (header.generation != c->queue->memory->generation || memcmp(command, r->command, MAX_COMMAND) != 0)
		return 0;

	uint16_t port = (uint16_t)u16_at(r->grant + r->next);
	r->next += 2;
	for (int i = 0; i < PLACES; i++) {
		r->grant[r->port_at[i]] = (uint8_t)(port >> 8);
		r->grant[r->port_at[i] + 1] = (uint8_t)port;
	}
	header.id = u32_at(bind->command->bytes + bind->id_at);
	header.reported = 0;
	header.seq = c->queue->memory->seq + 1;
	header.version = c->slot->version;
	memcpy(r->grant, &header, sizeof header);
	grant_store(c, (struct span){r->grant, r->grant_size});
	return port;
}
