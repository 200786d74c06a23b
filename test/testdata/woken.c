/* woken PEER_IP destroys IDs just as their events arrive, while another thread polls the channel.
 * If poll wakes that thread and it then finds no event, a program such as rping waits for ever.
 * Nothing listens on the peer's port 1. */
#include "commands.h"

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <time.h>

enum { ROUNDS = 1000, PATIENCE_US = 20000 };

static const char *peer;
static int channel;
static _Atomic uint32_t last_routed, last_resolved;
static _Atomic int empty_wake_ups;
/* A destroy gives up on a reader that gets no turn, as can happen on a busy machine. */
static int gave_up;

static long now_us(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void *read_events(void *unused)
{
	for (;;) {
		struct rdma_ucm_event_resp e;
		CHECK(poll(&(struct pollfd){channel, POLLIN, 0}, 1, -1) == 1);
		if (get_event(channel, &e) != 0)
			empty_wake_ups++;
		else if (e.event == ADDR_RESOLVED)
			last_resolved = e.id;
		else if (e.event == ROUTE_RESOLVED)
			last_routed = e.id;
	}
	return unused;
}

/* The peer's refusal follows. */
static uint32_t dial(void)
{
	uint32_t id = resolve_port(channel, peer, 1);
	while (last_resolved != id)
		sched_yield();
	CHECK(COMMAND(channel, RESOLVE_ROUTE, resolve_route, 0, id, 1000) == 0);
	while (last_routed != id)
		sched_yield();
	CHECK(COMMAND(channel, CONNECT, connect, 0, .conn_param = {.qp_num = id + 2, .valid = 1}, .id = id) == 0);
	return id;
}

static void destroy_around_refusals(const char *name)
{
	long delay_us = 0;
	for (int round = 0; round < ROUNDS; round++) {
		uint32_t id = dial();
		for (long end = now_us() + delay_us; now_us() < end;)
			sched_yield();
		long start = now_us();
		uint32_t reported = destroy(channel, id);
		if (now_us() - start >= PATIENCE_US)
			gave_up++;
		/* This keeps the destroy close to the refusal, on a machine of any speed. */
		int had_refusal = reported > 2;
		delay_us += had_refusal ? -delay_us / 8 - 1 : delay_us / 8 + 1;
	}
	printf("%s: %d empty wake-ups, and %d destroys gave up\n", name, empty_wake_ups, gave_up);
	CHECK(empty_wake_ups <= gave_up);
}

/* Once a child has used a queue, its commands all wait for the agent. */
static void use_in_a_child(void)
{
	int status;
	pid_t child = fork();
	if (child == 0) {
		CHECK(COMMAND(channel, DISCONNECT, disconnect, 0, 0) != 0);
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv)
{
	pthread_t reader;
	CHECK(argc == 2);
	peer = argv[1];
	setlinebuf(stdout);
	channel = open_channel();
	CHECK(fcntl(channel, F_SETFL, O_NONBLOCK) == 0);
	CHECK(pthread_create(&reader, NULL, read_events, NULL) == 0);
	destroy_around_refusals("queued");
	use_in_a_child();
	destroy_around_refusals("waiting");
}
