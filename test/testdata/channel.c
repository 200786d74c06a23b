/* channel OWN_IP PEER_IP checks an event channel's descriptor, through the
 * kernel's command ABI alone. The peer listens on port 1. */
#include "commands.h"

#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

/* The last name printed says where a run hangs. */
#define STEP(check) (puts(#check), check())

/* MANY is more events than the agent sends ahead. */
enum { THREADS = 8, ROUNDS = 50, MANY = 80 };

/* A cancelled thread's frames stay poisoned, and the sanitizer would trip over them itself. */
const char *__asan_default_options(void) { return "use_sigaltstack=0"; }

static const char *own, *peer;
static int channel;

static uint32_t expect(int fd, uint32_t kind)
{
	struct rdma_ucm_event_resp e;
	CHECK(get_event(fd, &e) == 0 && e.event == kind && e.status == 0 && e.uid == 42);
	return e.id;
}

static uint32_t resolve(int fd, const char *ip) { return resolve_port(fd, ip, 1); }

static int readable(int fd, int timeout_ms) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms); }

static void readiness(void)
{
	struct rdma_ucm_event_resp e;
	struct stat st;
	fd_set set;
	CHECK(fstat(channel, &st) == 0 && S_ISCHR(st.st_mode));
	CHECK(readable(channel, 0) == 0);
	fcntl(channel, F_SETFL, O_NONBLOCK);
	CHECK(get_event(channel, &e) == EAGAIN);
	uint32_t id = resolve(channel, own);
	FD_ZERO(&set);
	FD_SET(channel, &set);
	CHECK(select(channel + 1, &set, NULL, NULL, NULL) == 1);
	CHECK(destroy(channel, id) == 0); /* which takes its event back */
	CHECK(readable(channel, 0) == 0 && get_event(channel, &e) == EAGAIN);
	fcntl(channel, F_SETFL, 0);

	/* An ID takes its events along to another channel; a copy of a descriptor is the same channel. */
	int first = open_channel(), other = dup(first);
	uint32_t reported;
	close(first);
	id = resolve(channel, own);
	CHECK(readable(channel, -1) == 1);
	CHECK(COMMAND(other, MIGRATE_ID, migrate_id, 4, .response = (uintptr_t)&reported, .id = id, .fd = channel) == 0);
	expect(other, ADDR_RESOLVED);
	CHECK(readable(channel, 0) == 0 && readable(other, 0) == 0);
	CHECK(COMMAND(channel, LISTEN, listen, 0, .id = id) == EINVAL);
	CHECK(COMMAND(other, JOIN_MCAST, join_mcast, 4, .response = (uintptr_t)&reported, .id = id) == EINVAL);
	CHECK(COMMAND(other, GET_EVENT, get_event, sizeof e, 0) == EFAULT && write(other, "x", 1) == -1 && errno == EINVAL);
	close(other);
}

/* Sent or not, events keep their order, go with their ID, and are counted when taken. */
static void many_events(void)
{
	int fd = open_channel(), other = open_channel(), status;
	uint32_t ids[MANY], reported;
	for (int i = 0; i < MANY; i++)
		ids[i] = resolve(fd, own);
	for (int i = 0; i < MANY; i += 4) {
		CHECK(readable(fd, -1) == 1 && expect(fd, ADDR_RESOLVED) == ids[i]);
		CHECK(destroy(fd, ids[i + 1]) == 0 && destroy(fd, ids[i]) == 1);
		CHECK(COMMAND(other, MIGRATE_ID, migrate_id, 4, .response = (uintptr_t)&reported, .id = ids[i + 2], .fd = fd) == 0 && reported == 0);
		CHECK(expect(other, ADDR_RESOLVED) == ids[i + 2] && readable(other, 0) == 0);
		CHECK(expect(fd, ADDR_RESOLVED) == ids[i + 3]);
	}
	CHECK(readable(fd, 0) == 0);

	/* What was sent to the parent is the child's too, and nobody gets it twice. */
	for (int i = 0; i < 4; i++)
		ids[i] = resolve(fd, own);
	CHECK(expect(fd, ADDR_RESOLVED) == ids[0]);
	pid_t child = fork();
	if (child == 0)
		_exit(expect(fd, ADDR_RESOLVED) != ids[1] || expect(fd, ADDR_RESOLVED) != ids[2]);
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	CHECK(readable(fd, -1) == 1 && expect(fd, ADDR_RESOLVED) == ids[3] && readable(fd, 0) == 0);
	for (int i = 0; i < 4; i++)
		CHECK(destroy(fd, ids[i]) == 1);
	close(fd);
	close(other);
}

static uint32_t start_connect(int fd, const char *ip)
{
	uint32_t id = resolve(fd, ip);
	expect(fd, ADDR_RESOLVED);
	CHECK(COMMAND(fd, RESOLVE_ROUTE, resolve_route, 0, id, 1000) == 0);
	expect(fd, ROUTE_RESOLVED);
	CHECK(COMMAND(fd, CONNECT, connect, 0, .conn_param = {.qp_num = id + 2, .valid = 1}, .id = id) == 0);
	return id;
}

static int attributes(int fd, uint32_t id, uint32_t state)
{
	struct ib_uverbs_qp_attr attr;
	int error = COMMAND(fd, INIT_QP_ATTR, init_qp_attr, sizeof attr, (uintptr_t)&attr, id, state);
	CHECK(error || state != RTR || attr.dest_qp_num != 0);
	return error;
}

/* An answer that came with a request goes when the request does, by either side's doing. */
static void outdated_answers(void)
{
	int server = open_channel(), client = open_channel();
	uint32_t listener;
	CHECK(COMMAND(server, CREATE_ID, create_id, 4, .uid = 42, .response = (uintptr_t)&listener, .ps = RDMA_PS_TCP) == 0);
	CHECK(COMMAND(server, BIND_IP, bind_ip, 0, .addr = {.sin6_family = AF_INET6, .sin6_port = htons(1)}, .id = listener) == 0);
	CHECK(COMMAND(server, LISTEN, listen, 0, .id = listener) == 0);
	uint32_t id = start_connect(client, own), request = expect(server, CONNECT_REQUEST);
	CHECK(attributes(server, request, RTR) == 0);
	destroy(client, id);
	for (int tries = 0; attributes(server, request, RTR) != EINVAL; tries++)
		CHECK(tries < 30000 && usleep(1000) == 0);

	start_connect(client, own);
	request = expect(server, CONNECT_REQUEST);
	CHECK(COMMAND(server, REJECT, reject, 0, .id = request) == 0 && attributes(server, request, RTR) == EINVAL);
	close(server);
	close(client);
}

static void await_edge(int epoll)
{
	struct epoll_event edge;
	CHECK(epoll_wait(epoll, &edge, 1, -1) == 1 && edge.events == EPOLLIN);
}

static int watch_edges(int fd)
{
	int epoll = epoll_create1(0);
	CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN | EPOLLOUT | EPOLLET}) == 0);
	return epoll;
}

/* The descriptor is never writable, and each event is an edge, though none is taken. */
static void edges(void)
{
	int fd = open_channel(), epoll = watch_edges(fd);
	CHECK(poll(&(struct pollfd){fd, POLLIN | POLLOUT, 0}, 1, 0) == 0);
	for (int i = 0; i < 20; i++) {
		resolve(fd, own);
		await_edge(epoll);
	}
	close(epoll);
	close(fd);
}

static int count_descriptors(void)
{
	int count = 0;
	DIR *d = opendir("/proc/self/fd");
	while (readdir(d))
		count++;
	closedir(d);
	return count;
}

static void one_descriptor_each(void)
{
	int fds[MANY], before = count_descriptors();
	for (int i = 0; i < MANY; i++)
		fds[i] = open_channel();
	CHECK(count_descriptors() == before + MANY);
	for (int i = 0; i < MANY; i++)
		close(fds[i]);
	CHECK(count_descriptors() == before);
}

/* Events that were sent need no agent, to be taken or to go with their ID, and nor do
 * queued commands. The next agent repeats neither. */
static void events_across_a_restart(void)
{
	int fd = open_channel();
	uint32_t first = resolve(fd, own), second = resolve(fd, own), abandoned = resolve(fd, own);
	CHECK(expect(fd, ADDR_RESOLVED) == first && expect(fd, ADDR_RESOLVED) == second && expect(fd, ADDR_RESOLVED) == abandoned);
	int epoll = watch_edges(fd);
	CHECK(COMMAND(fd, RESOLVE_ROUTE, resolve_route, 0, second, 1000) == 0);
	await_edge(epoll);
	CHECK(COMMAND(fd, RESOLVE_ROUTE, resolve_route, 0, first, 1000) == 0);
	await_edge(epoll);
	CHECK(COMMAND(fd, RESOLVE_ROUTE, resolve_route, 0, abandoned, 1000) == 0);
	await_edge(epoll);
	close(epoll);
	puts("holding events");
	getchar();
	CHECK(expect(fd, ROUTE_RESOLVED) == second && expect(fd, ROUTE_RESOLVED) == first);
	CHECK(readable(fd, 0) == 1 && destroy(fd, abandoned) == 1 && readable(fd, 0) == 0);
	uint32_t third = resolve(fd, own);
	puts("took them");
	getchar();
	CHECK(expect(fd, ADDR_RESOLVED) == third);
	CHECK(readable(fd, 0) == 0 && destroy(fd, first) == 2 && destroy(fd, second) == 2 && readable(fd, 0) == 0);
	close(fd);
}

static void on_alarm(int signal) { (void)signal; }

static void *resolve_later(void *unused)
{
	usleep(100000);
	resolve(channel, own);
	return unused;
}

static void signals(void)
{
	struct rdma_ucm_event_resp e;
	struct sigaction action = {.sa_handler = on_alarm};
	pthread_t thread;
	sigaction(SIGALRM, &action, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL);
	CHECK(get_event(channel, &e) == EINTR);
	action.sa_flags = SA_RESTART;
	sigaction(SIGALRM, &action, NULL);
	pthread_create(&thread, NULL, resolve_later, NULL);
	expect(channel, ADDR_RESOLVED);
	setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
	pthread_join(thread, NULL);
}

/* Every thread makes events and takes anyone's; none may be lost or doubled. */
static void *take_turns(void *unused)
{
	for (int i = 0; i < ROUNDS; i++) {
		struct rdma_ucm_event_resp e;
		resolve(channel, own);
		CHECK(get_event(channel, &e) == 0 && destroy(channel, e.id) == 1);
	}
	return unused;
}

static void threads(void)
{
	pthread_t threads[THREADS];
	for (int i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, take_turns, NULL);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
}

static void *take_one(void *fd)
{
	struct rdma_ucm_event_resp e;
	CHECK(get_event(*(int *)fd, &e) == 0);
	return NULL;
}

/* A migration brings two events at once, and both of those who sleep must wake. */
static void burst(int fd)
{
	uint32_t id = resolve(channel, own), reported;
	CHECK(readable(channel, -1) == 1 && COMMAND(channel, RESOLVE_ROUTE, resolve_route, 0, id, 1000) == 0);
	usleep(100000);
	CHECK(COMMAND(fd, MIGRATE_ID, migrate_id, 4, .response = (uintptr_t)&reported, .id = id, .fd = channel) == 0);
}

static void sleepers(void)
{
	int fd = open_channel(), status;
	pthread_t threads[2];
	for (int i = 0; i < 2; i++)
		pthread_create(&threads[i], NULL, take_one, &fd);
	burst(fd);
	for (int i = 0; i < 2; i++)
		pthread_join(threads[i], NULL);

	for (int i = 0; i < 2; i++)
		if (fork() == 0)
			_exit(take_one(&fd) != NULL);
	burst(fd);
	for (int i = 0; i < 2; i++)
		CHECK(wait(&status) > 0 && status == 0);
	CHECK(readable(fd, 0) == 0);
	close(fd);
}

static _Atomic long waiter;

static void *wait_for_ever(void *fd)
{
	waiter = syscall(SYS_gettid);
	take_one(fd);
	CHECK(!"the wait ended");
}

static int is_in_call(long thread, long number)
{
	char text[64];
	snprintf(text, sizeof text, "/proc/thread-self/../%ld/syscall", thread);
	FILE *f = fopen(text, "r");
	int is = f && fgets(text, sizeof text, f) && text[0] != 'r' && atol(text) == number;
	if (f)
		fclose(f);
	return is;
}

static pthread_t start_waiter(void *(*wait)(void *), int *fd)
{
	pthread_t thread;
	waiter = 0;
	pthread_create(&thread, NULL, wait, fd);
	while (!is_in_call(waiter, SYS_recvfrom))
		usleep(1000);
	return thread;
}

static void *cancel(pthread_t thread)
{
	void *result;
	pthread_cancel(thread);
	pthread_join(thread, &result);
	return result;
}

/* A wait outlasts another thread's close, also when an event then wakes it. */
static void close_under_a_wait(void)
{
	int fd = open_channel(), copy = dup(fd);
	pthread_t thread = start_waiter(wait_for_ever, &fd);
	close(fd);
	resolve(copy, own);
	usleep(100000);
	CHECK(cancel(thread) == PTHREAD_CANCELED);
	close(copy);
}

static int bind_port(int fd, uint16_t port)
{
	uint32_t id;
	CHECK(COMMAND(fd, CREATE_ID, create_id, 4, .uid = 42, .response = (uintptr_t)&id, .ps = RDMA_PS_TCP) == 0);
	return COMMAND(fd, BIND_IP, bind_ip, 0, .addr = {.sin6_family = AF_INET6, .sin6_port = htons(port)}, .id = id);
}

static void *call_for_ever(void *fd)
{
	for (;;) {
		bind_port(*(int *)fd, 2);
		resolve(*(int *)fd, own);
		take_one(fd);
	}
	return NULL;
}

/* A thread that is cancelled in any call leaves the channel to close, and its port to go. */
static void cancellation(void)
{
	int before = count_descriptors();
	for (int i = 0; i < ROUNDS; i++) {
		int fd = open_channel();
		pthread_t thread;
		CHECK(bind_port(fd, 2) == 0);
		if (i % 2 == 0) {
			thread = start_waiter(wait_for_ever, &fd);
		} else {
			pthread_create(&thread, NULL, call_for_ever, &fd);
			usleep(20 * i);
		}
		CHECK(cancel(thread) == PTHREAD_CANCELED);
		close(fd);
	}
	CHECK(count_descriptors() == before);
}

static _Atomic int takers;

static void *take_and_count(void *fd)
{
	waiter = syscall(SYS_gettid);
	take_one(fd);
	takers++;
	return NULL;
}

/* The event wakes the first of two sleepers, which is cancelled at that moment. One of them must get it. */
static void cancelled_sleeper(void)
{
	int fd = open_channel();
	for (int i = 0; i < ROUNDS; i++) {
		pthread_t first = start_waiter(take_and_count, &fd), second = start_waiter(take_and_count, &fd);
		resolve(fd, own);
		usleep(10 * i);
		cancel(first);
		while (takers == i)
			usleep(1000);
		cancel(second);
		CHECK(takers == i + 1 && readable(fd, 0) == 0);
	}
	close(fd);
}

static _Atomic long destroyer;
static _Atomic int is_destroyed;

/* It takes one event, and a second only while the destroyer pauses. It returns whether it got that. */
static void *read_late(void *fd)
{
	struct rdma_ucm_event_resp e;
	expect(*(int *)fd, ADDR_RESOLVED);
	takers++;
	while (!is_destroyed && !is_in_call(destroyer, SYS_nanosleep) && !is_in_call(destroyer, SYS_clock_nanosleep))
		sched_yield();
	return get_event(*(int *)fd, &e) == 0 ? fd : NULL;
}

/* Starts a reader, and destroys an ID under it. It returns whether the reader got that ID's last event. */
static int destroy_under_a_reader(int fd)
{
	pthread_t thread;
	void *got;
	uint32_t id = resolve(fd, own);
	CHECK(readable(fd, -1) == 1);
	takers = is_destroyed = 0;
	destroyer = 0;
	pthread_create(&thread, NULL, read_late, &fd);
	while (takers == 0)
		sched_yield();
	CHECK(COMMAND(fd, RESOLVE_ROUTE, resolve_route, 0, id, 1000) == 0 && readable(fd, -1) == 1);
	destroyer = syscall(SYS_gettid);
	uint32_t reported = destroy(fd, id);
	is_destroyed = 1;
	pthread_join(thread, &got);
	CHECK(reported == (got ? 2 : 1) && readable(fd, 0) == 0);
	return got != NULL;
}

/* A destroy leaves an event to the thread that reads the channel, but does not depend on that thread. */
static void late_reader(void)
{
	int fd = open_channel();
	fcntl(fd, F_SETFL, O_NONBLOCK);
	for (int tries = 0; !destroy_under_a_reader(fd); tries++)
		CHECK(tries < ROUNDS);
	uint32_t id = resolve(fd, own);
	CHECK(readable(fd, -1) == 1 && destroy(fd, id) == 0 && readable(fd, 0) == 0);
	close(fd);
}

static void threads_and_fork(void)
{
	int status;
	pid_t child = fork();
	threads();
	if (child == 0)
		_exit(0);
	CHECK(waitpid(child, &status, 0) == child && status == 0 && readable(channel, 0) == 0);
}

static uint32_t connect_to_peer(void)
{
	uint32_t id = start_connect(channel, peer);
	expect(channel, CONNECT_RESPONSE);
	CHECK(attributes(channel, id, RTR) == 0);
	CHECK(COMMAND(channel, ACCEPT, accept, 0, .id = id) == 0);
	return id;
}

int main(int argc, char **argv)
{
	struct epoll_event ready = {.events = EPOLLIN};
	CHECK(argc == 3);
	own = argv[1], peer = argv[2];
	setlinebuf(stdout);
	if (open_channel() < 0 || (channel = open_channel()) < 0)
		return open_channel() < 0;
	STEP(readiness);
	STEP(signals);
	STEP(threads);
	CHECK(readable(channel, 0) == 0);
	STEP(outdated_answers);
	STEP(close_under_a_wait);
	STEP(cancellation);
	STEP(cancelled_sleeper);
	STEP(late_reader);
	STEP(edges);
	STEP(one_descriptor_each);
	STEP(events_across_a_restart);
	/* A queue that a child has used queues no more, so these come last. */
	STEP(many_events);
	STEP(sleepers);
	STEP(threads_and_fork);
	close(channel);
	channel = open_channel();

	int epoll = epoll_create1(0);
	uint32_t id = connect_to_peer();
	epoll_ctl(epoll, EPOLL_CTL_ADD, channel, &ready);
	puts("first is up");
	getchar();
	CHECK(epoll_wait(epoll, &ready, 1, -1) == 1);
	expect(channel, DISCONNECTED);
	CHECK(destroy(channel, id) >= 4 && epoll_wait(epoll, &ready, 1, 0) == 0);
	puts("ready for the gap");
	getchar();
	connect_to_peer();
	puts("second is up");
	pause();
}
