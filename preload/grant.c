/* What the agent has said beforehand about each ID: which commands will succeed, and
 * how queries are answered. Without a grant, or without memory for it, the agent is asked. */
#include "channel.h"

struct grant {
	/* The next in its bucket. */
	struct grant *next;
	/* The rules, and then the answers. It is NULL if there are neither. */
	uint8_t *bytes;
	size_t answers_size;
	/* Its seq is that of the last call on the ID, if that is the later. */
	struct grant_header header;
	/* A queued command has moved the ID on, so only lasting rules hold. */
	bool used;
	/* The port space, while this is the grant that the library made with the ID. Else 0. */
	uint16_t space;
};

/* IDs are numbered in order, so their low bits spread them. */
static struct grant **bucket_of(const struct grants *table, uint32_t id) { return &table->buckets[id & (table->bucket_count - 1)]; }

/* It returns what points at the ID's grant, or NULL. Once two processes use a queue,
 * neither knows what the other has done with an ID. */
static struct grant **place_of(struct channel *c, uint32_t id)
{
	if (c->queue->memory->used_by_child || c->grants.count == 0)
		return NULL;
	struct grant **place = bucket_of(&c->grants, id);
	while (*place && (*place)->header.id != id)
		place = &(*place)->next;
	return *place ? place : NULL;
}

static struct grant *find(struct channel *c, uint32_t id)
{
	struct grant **place = place_of(c, id);
	return place ? *place : NULL;
}

static struct grant *unlink_at(struct grant **place)
{
	struct grant *g = *place;
	*place = g->next;
	return g;
}

static void link_into(struct grants *table, struct grant *g)
{
	struct grant **bucket = bucket_of(table, g->header.id);
	g->next = *bucket;
	*bucket = g;
}

static void free_grant(struct grant *g)
{
	pool_give(g->bytes, g->header.rules_size + g->answers_size);
	pool_give(g, sizeof *g);
}

static void free_buckets(struct grants *table) { pool_give(table->buckets, table->bucket_count * sizeof *table->buckets); }

void grant_forget(struct channel *c, uint32_t id)
{
	struct grant **place = place_of(c, id);
	if (place) {
		free_grant(unlink_at(place));
		c->grants.count--;
	}
}

void grant_forget_all(struct channel *c)
{
	for (uint32_t i = 0; i < c->grants.bucket_count; i++)
		while (c->grants.buckets[i])
			free_grant(unlink_at(&c->grants.buckets[i]));
	free_buckets(&c->grants);
}

/* Without memory for more buckets, the old ones get longer. */
static void grow(struct grants *table)
{
	struct grants larger = {.bucket_count = table->bucket_count ? 2 * table->bucket_count : 4, .count = table->count};
	larger.buckets = pool_take(larger.bucket_count * sizeof *larger.buckets);
	if (!larger.buckets)
		return;
	for (uint32_t i = 0; i < table->bucket_count; i++)
		while (table->buckets[i])
			link_into(&larger, unlink_at(&table->buckets[i]));
	free_buckets(table);
	*table = larger;
}

/* The new grant has no rules yet. */
static struct grant *add(struct channel *c, struct grant_header header)
{
	if (c->queue->memory->used_by_child)
		return NULL;
	grant_forget(c, header.id);
	if (c->grants.count >= c->grants.bucket_count)
		grow(&c->grants);
	struct grant *g = c->grants.buckets ? pool_take(sizeof *g) : NULL;
	if (!g)
		return NULL;
	g->header = header;
	g->header.rules_size = 0;
	link_into(&c->grants, g);
	c->grants.count++;
	return g;
}

void grant_store(struct channel *c, struct span grant)
{
	struct grant_header header;
	if (grant.size < sizeof header)
		return;
	memcpy(&header, grant.at, sizeof header);
	size_t size = grant.size - sizeof header;
	if (header.rules_size > size)
		return;
	struct grant *g = find(c, header.id);
	/* It was made before the program's last command on the ID had run. */
	if (g && !reached(header.seq, g->header.seq)) {
		g->header.reported = header.reported;
		return;
	}
	g = add(c, header);
	if (!g || size == 0)
		return;
	g->bytes = pool_take(size);
	if (!g->bytes)
		return;
	g->header.rules_size = header.rules_size;
	memcpy(g->bytes, grant.at + sizeof header, size);
	g->answers_size = size - header.rules_size;
}

static bool is_revoked(const struct channel *c, const struct grant *g) { return g->header.generation != c->queue->memory->generation; }
static bool is_outdated(const struct channel *c, const struct grant *g) { return g->used || g->header.version != c->slot->version; }

bool grant_answer(struct channel *c, uint32_t id, uint32_t argument, const struct command *cmd)
{
	const struct grant *g = find(c, id);
	if (!g || is_revoked(c, g) || is_outdated(c, g))
		return false;
	for (size_t at = 0; at + 12 <= g->answers_size;) {
		const uint8_t *answer = g->bytes + g->header.rules_size + at;
		size_t size = u32_at(answer + 8);
		at += 12 + size;
		if (at <= g->answers_size && u32_at(answer) == cmd->number && u32_at(answer + 4) == argument && size <= cmd->room) {
			memcpy(cmd->response, answer + 12, size);
			return true;
		}
	}
	return false;
}

/* A condition is an offset of 16 bits, and the least and the most that the byte there may be. */
static bool meets(const struct command *cmd, const uint8_t *conditions, size_t count)
{
	for (const uint8_t *condition = conditions; condition < conditions + 4 * count; condition += 4) {
		size_t at = u16_at(condition);
		if (at >= MAX_COMMAND || cmd->bytes[at] < condition[2] || cmd->bytes[at] > condition[3])
			return false;
	}
	return true;
}

enum { NO_RULE = -1 };

/* It returns the flags of a rule for the class that has the wanted ones, and allows the command. */
static int match(struct span rules, int class, const struct command *cmd, int wanted)
{
	for (size_t at = 0; at + 4 <= rules.size;) {
		const uint8_t *rule = rules.at + at;
		size_t count = u16_at(rule + 2);
		at += 4 + 4 * count;
		if (at <= rules.size && rule[0] == cmd->number && rule[1] >> CLASS_SHIFT == class && (rule[1] & wanted) == wanted && meets(cmd, rule + 4, count))
			return rule[1];
	}
	return NO_RULE;
}

/* The agent may be replacing these as they are read. */
static int match_class(const struct memory *m, int class, const struct command *cmd, int wanted)
{
	uint32_t version = m->rules_version;
	uint32_t size = m->rules_used;
	int flags = match((struct span){m->rules, size <= RULES_SIZE ? size : 0}, class, cmd, wanted);
	atomic_thread_fence(memory_order_acquire);
	return version == m->rules_version ? flags : NO_RULE;
}

static uint32_t take_number(struct queue *q)
{
	uint32_t generation = q->memory->generation;
	if (q->numbers_left == 0 || q->numbers_generation != generation) {
		q->next_number = atomic_exchange(&q->memory->next_block, 0);
		q->numbers_left = q->next_number ? BLOCK : 0;
		q->numbers_generation = generation;
	}
	if (q->numbers_left == 0)
		return 0;
	q->numbers_left--;
	return q->next_number++;
}

/* It returns the number for a CREATE_ID that is queued next, or 0 if it may not be. */
uint32_t grant_new_id(struct channel *c, const struct command *cmd, uint16_t space)
{
	struct memory *m = c->queue->memory;
	if (m->used_by_child || match_class(m, CLASS_NEW_ID, cmd, 0) == NO_RULE)
		return 0;
	uint32_t id = take_number(c->queue);
	if (id == 0)
		return 0;
	struct grant *g = add(c, (struct grant_header){.id = id, .seq = m->seq + 1, .class = CLASS_NEW_ID});
	if (g)
		g->space = space;
	return id;
}

/* It is 0 unless the ID is as grant_new_id has made it, but for options that leave it its rules. */
uint16_t grant_space_if_new(struct channel *c, uint32_t id)
{
	const struct grant *g = find(c, id);
	return g && !g->used ? g->space : 0;
}

/* They are most of a grant, and of no use once the ID has moved on. Without memory for the rules alone, those go too. */
static void drop_answers(struct grant *g)
{
	if (g->answers_size == 0)
		return;
	uint8_t *rules = pool_take(g->header.rules_size);
	if (rules)
		memcpy(rules, g->bytes, g->header.rules_size);
	pool_give(g->bytes, g->header.rules_size + g->answers_size);
	g->bytes = rules;
	g->answers_size = 0;
	if (!rules)
		g->header.rules_size = 0;
}

/* If it returns true, the command must be the next call that is queued. */
bool grant_use(struct channel *c, uint32_t id, const struct command *cmd, uint32_t *reported)
{
	struct grant *g = find(c, id);
	if (!g || (g->header.class != CLASS_NEW_ID && is_revoked(c, g)))
		return false;
	int flags = match((struct span){g->bytes, g->header.rules_size}, NO_CLASS, cmd, is_outdated(c, g) ? RULE_LASTING : 0);
	if (flags == NO_RULE && g->header.class != NO_CLASS)
		flags = match_class(c->queue->memory, g->header.class, cmd, g->used ? RULE_LASTING : 0);
	if (flags == NO_RULE)
		return false;
	if (!(flags & RULE_KEEPS_RULES))
		g->used = true;
	g->header.seq = c->queue->memory->seq + 1;
	drop_answers(g);
	*reported = g->header.reported;
	return true;
}
