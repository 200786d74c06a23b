/* churn serve PORTS accepts on ports 1 to PORTS, for ever.
 *
 * churn dial PORTS PEER_IP HELD makes that many connections, to the ports in turn. From a
 * first line of input until a second it makes and ends others. At a third it ends those that it holds.
 *
 * Any event but those of an orderly connection is a failure, and so is one out of turn. */
#include "commands.h"

#include <poll.h>
#include <search.h>
#include <stdbool.h>

enum { PARALLEL = 32, USER = 42 };

static int channel;

/* What is known of an ID. */
struct record {
	uint32_t id, last_event, events;
};
static void *records;

static int by_id(const void *a, const void *b) { return memcmp(a, b, sizeof(uint32_t)); }

static struct record *add(uint32_t id)
{
	struct record *r = malloc(sizeof *r);
	*r = (struct record){.id = id, .last_event = UINT32_MAX};
	CHECK(*(struct record **)tsearch(r, &records, by_id) == r);
	return r;
}

static void end(struct record *r)
{
	CHECK(destroy(channel, r->id) == r->events);
	tdelete(r, &records, by_id);
	free(r);
}

/* It returns the ID of the next event. */
static struct record *next(void)
{
	static const uint32_t before[] = {[ADDR_RESOLVED] = UINT32_MAX, [ROUTE_RESOLVED] = ADDR_RESOLVED, [CONNECT_RESPONSE] = ROUTE_RESOLVED, [ESTABLISHED] = CONNECT_REQUEST};
	struct rdma_ucm_event_resp e;
	CHECK(get_event(channel, &e) == 0);
	if (e.status != 0)
		printf("event %u has status %d\n", e.event, (int)e.status);
	CHECK(e.status == 0 && e.uid == USER);
	if (e.event == CONNECT_REQUEST) {
		struct record *r = add(e.id);
		r->last_event = e.event;
		return r;
	}
	struct record **r = tfind(&e.id, &records, by_id);
	CHECK(r && (e.event == DISCONNECTED || (e.event <= ESTABLISHED && (*r)->last_event == before[e.event])));
	(*r)->last_event = e.event;
	(*r)->events++;
	return *r;
}

static void ask_attributes(uint32_t id)
{
	struct ib_uverbs_qp_attr attr;
	CHECK(COMMAND(channel, INIT_QP_ATTR, init_qp_attr, sizeof attr, (uintptr_t)&attr, id, RTR) == 0 && attr.dest_qp_num != 0);
}

static void disconnect(uint32_t id) { CHECK(COMMAND(channel, DISCONNECT, disconnect, 0, id) == 0); }

/* No two connections that an agent sees at one time may name the same QP.
 * The top half of the range is where it picks numbers for clients without one. */
static uint32_t new_qp(void)
{
	enum { FIRST = 2, TOP_HALF = 1 << 23, RANGES = 16, RANGE_SIZE = (TOP_HALF - FIRST) / RANGES };
	static uint32_t count;
	uint32_t range = (uint32_t)getpid() % RANGES;
	return FIRST + range * RANGE_SIZE + count++ % RANGE_SIZE;
}

static void serve(int ports)
{
	for (int port = 1; port <= ports; port++) {
		uint32_t id;
		CHECK(COMMAND(channel, CREATE_ID, create_id, 4, .uid = USER, .response = (uintptr_t)&id, .ps = RDMA_PS_TCP) == 0);
		CHECK(COMMAND(channel, BIND_IP, bind_ip, 0, .addr = {.sin6_family = AF_INET6, .sin6_port = htons(port)}, .id = id) == 0);
		CHECK(COMMAND(channel, LISTEN, listen, 0, .id = id) == 0);
	}
	puts("listening");
	for (;;) {
		struct record *r = next();
		if (r->last_event == CONNECT_REQUEST) {
			ask_attributes(r->id);
			CHECK(COMMAND(channel, ACCEPT, accept, 0, .uid = USER, .conn_param = {.qp_num = new_qp(), .valid = 1}, .id = r->id) == 0);
		} else if (r->last_event == DISCONNECTED) {
			disconnect(r->id);
			end(r);
		}
	}
}

static const char *peer;
static int peer_ports;

static void start_dial(void)
{
	static int turn;
	add(resolve_port(channel, peer, 1 + turn++ % peer_ports));
}

/* It takes the dials on until one is established or has ended, and returns that one. */
static struct record *next_outcome(void)
{
	for (;;) {
		struct record *r = next();
		if (r->last_event == ADDR_RESOLVED) {
			CHECK(COMMAND(channel, RESOLVE_ROUTE, resolve_route, 0, r->id, 1000) == 0);
		} else if (r->last_event == ROUTE_RESOLVED) {
			CHECK(COMMAND(channel, CONNECT, connect, 0, .conn_param = {.qp_num = new_qp(), .valid = 1}, .id = r->id) == 0);
		} else if (r->last_event == CONNECT_RESPONSE) {
			ask_attributes(r->id);
			CHECK(COMMAND(channel, ACCEPT, accept, 0, .id = r->id) == 0);
			return r;
		} else {
			return r;
		}
	}
}

static bool has_input(void) { return poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) == 1; }

static void await_line(void)
{
	for (char c = 0; c != '\n';)
		CHECK(read(STDIN_FILENO, &c, 1) == 1);
}

static uint32_t *hold(int count)
{
	uint32_t *ids = calloc(count + 1, sizeof *ids);
	for (int started = 0, made = 0; made < count; made++) {
		for (; started < count && started - made < PARALLEL; started++)
			start_dial();
		struct record *r = next_outcome();
		CHECK(r->last_event == CONNECT_RESPONSE);
		ids[made] = r->id;
	}
	return ids;
}

static long churn(void)
{
	long ended = 0;
	int open = 0;
	for (;;) {
		for (; open < PARALLEL && !has_input(); open++)
			start_dial();
		if (open == 0)
			return ended;
		struct record *r = next_outcome();
		if (r->last_event == CONNECT_RESPONSE) {
			disconnect(r->id);
		} else {
			end(r);
			open--;
			ended++;
		}
	}
}

static void dial(int held)
{
	uint32_t *ids = hold(held);
	puts("holding");
	await_line();
	printf("churned %ld\n", churn());
	await_line();
	await_line();
	for (int i = 0; i < held; i++) {
		disconnect(ids[i]);
		struct record *r = next();
		CHECK(r->id == ids[i] && r->last_event == DISCONNECTED);
		end(r);
	}
	free(ids);
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	CHECK(argc == 3 || argc == 5);
	channel = open_channel();
	CHECK(channel >= 0);
	if (strcmp(argv[1], "serve") == 0)
		serve(atoi(argv[2]));
	peer_ports = atoi(argv[2]);
	peer = argv[3];
	dial(atoi(argv[4]));
	return 0;
}
