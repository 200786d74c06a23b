/* What the library shares with the agent. docs/pod-protocol.md describes it, and the
 * agent's side is internal/podqueue. */
#ifndef RDMA_CM_PRELOAD_PROTOCOL_H
#define RDMA_CM_PRELOAD_PROTOCOL_H

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum {
	PROTOCOL_VERSION = 1,
	DIALECT_QUEUED = 3,
	MAX_FRAME = 2048,
	/* A reply, or an event, with its grant. */
	MAX_MESSAGE = 4096,
	EVENT_SIZE = 336,

	RING_SIZE = 64 << 10,
	RULES_SIZE = 28 << 10,
	SLOTS = 4096,
	WINDOW = 64,
	BLOCK = 128,
};

enum call_kind { CALL_RUN = 1, CALL_OPEN, CALL_CLOSE, CALL_SYNC };
/* The argument of a bind that waits, if reserved ports would be of use. */
enum { TAKES_RESERVATION = 1 };
enum rule_flags { RULE_LASTING = 1, RULE_KEEPS_RULES = 2 };
/* The rest of a rule's flags is the class of IDs that it is for. Later classes hold for one generation. */
enum { CLASS_SHIFT = 2, NO_CLASS = 0, CLASS_NEW_ID = 1 };

/* A frame's length, and what precedes the command in it. */
struct __attribute__((packed)) call_header {
	uint16_t length;
	uint8_t kind;
	uint32_t seq;
	uint64_t channel, argument;
};

/* Its rules and then its answers follow. */
struct __attribute__((packed)) grant_header {
	uint32_t id, reported, seq, generation, version;
	uint8_t class;
	uint16_t rules_size;
};

typedef _Atomic uint32_t counter;

struct slot {
	_Atomic uint64_t token;
	counter taken, version, announced, sending, sent, first_valid, repeated, wake_at, destroying;
	_Alignas(64) counter ids[WINDOW];
};

struct memory {
	counter tail;
	_Alignas(64) counter head;
	counter generation, rules_version, rules_used;
	_Alignas(64) counter asleep;
	counter next_block;

	/* The agent ignores these three. They are here for a forked child. */
	_Alignas(64) pthread_mutex_t lock;
	uint32_t seq;
	_Atomic uint8_t used_by_child;

	_Alignas(4096) uint8_t rules[RULES_SIZE];
	uint8_t ring[RING_SIZE];
	struct slot slots[SLOTS];
};

_Static_assert(offsetof(struct memory, next_block) == 132 && offsetof(struct memory, slots) == 96 << 10 && sizeof(struct slot) == 320,
	       "the layout is the agent's");

#endif
